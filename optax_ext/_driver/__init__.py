"""The one path that every update takes, whether it is a rule's, `fuse`'s or `accumulate`'s.

`plan` says what each leaf is, and `guards` what happens to the gradients as a whole. `driver`
makes a `job` of each plan, around a `body`, and `work` hands the jobs to the one primitive.
"""
