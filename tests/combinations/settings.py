"""What can be drawn of a run's surroundings, and how whole draws are made."""

import dataclasses
import random
from typing import NamedTuple

from tests.blindness import BREAKS
from tests.combinations import recipes
from tests.combinations.holders import HOLDERS
from tests.combinations.losses import GRADIENTS, LAYOUTS
from tests.combinations.recipes import ALL_WRAPPERS, CONDS, FACTORS, Recipe
from tests.sums import SUMS


@dataclasses.dataclass(frozen=True)
class Setting:
    gradients: str = "dense"
    period: int = 3
    """This and the kind of gradients decide the result. No other field does."""
    route: str = "step"
    sum: str = "apply_updates"
    holder: str = "dicts"
    across: str | None = None
    on_host: str | None = None
    donates: bool = False
    checkpoint: str | None = None
    mishap: str | None = None
    """What meets one further call, whose gradients are NaN."""
    has_grad_scale: bool = False
    metrics: str | None = None
    layout: str = "scanned"
    is_compact: bool = False
    """Whether a sparse gradient is a `RowGrad`, and an absent one None."""
    blind_to: str | None = None


BOTH = (False, True)
# A value that stands twice is drawn more often.
RECIPE_OPTIONS = {
    "storage": tuple(recipes.STORAGES),
    "optimizer": tuple(recipes.OPTIMIZERS),
    **dict.fromkeys(("is_guarded", "is_injected", "has_lr_scale", "is_slow"), BOTH),
}
SETTING_OPTIONS = {
    "route": ("update", "step", "value_and_step"),
    "gradients": GRADIENTS,
    "is_compact": BOTH,
    "period": (3, 8, 55),
    "sum": tuple(SUMS),
    "across": (None, "automatic", "explicit", "replicas", "shards", "vmap"),
    "holder": tuple(HOLDERS),
    "on_host": (None, None, "state", "weights and state"),
    "donates": BOTH,
    "checkpoint": (None, "msgpack", "pickle", "orbax"),
    "mishap": (None, "guard", "overflow", "found_inf"),
    "has_grad_scale": BOTH,
    "metrics": (None, "whole", "per_leaf"),
    "layout": tuple(LAYOUTS),
    "blind_to": (*[None] * 3 * len(BREAKS), *BREAKS),
}


class Draw(NamedTuple):
    recipe: Recipe
    setting: Setting

    @property
    def is_long(self):
        """A resonance of the 4-bit codes shows only after thousands of steps."""
        is_periodic = self.setting.gradients == "periodic"
        return is_periodic and self.recipe.is_slow and self.recipe.storage == "3 bytes"

    @property
    def calls(self):
        return 4000 if self.is_long else 192 if self.recipe.is_slow else 4

    @property
    def may_forecast(self):
        return self.setting.route == "value_and_step" and self.recipe.has_any("one pass")

    def _has_impossible_mishap(self):
        recipe, setting = self
        return {
            None: False,
            "guard": not recipe.skips_a_nan,
            "overflow": recipe.wrappers[-1:] != ("loss scale",),
            # It would spoil a window of ours.
            "found_inf": setting.route == "update" or recipe.has_any("accumulate", "weighted"),
        }[setting.mishap]

    def _cannot_be_compact(self):
        recipe, setting = self
        maps_gradients = recipe.has_any("clip", "masked", "ema", *CONDS, *recipes.PARTITIONS)
        return (
            setting.gradients not in ("sparse", "absent")
            or (setting.holder, setting.route) not in [("dicts", "step"), ("dicts", "update")]
            or maps_gradients
            or recipe.optimizer == "direction"
            or setting.across in ("explicit", "shards")
        )

    def _cannot_be_sharded(self):
        """Optax's own reductions, and this loss's products, would see only one shard."""
        recipe, setting = self
        reduces = recipe.has_any("clip", "apply_if_finite") or recipe.optimizer == "fused lamb"
        # Optax's `cond` wants both branches to vary alike.
        is_refused = recipe.has_any("MultiSteps") or "marks" in recipe.optimizer
        return reduces or is_refused or setting.gradients == "products" or setting.holder != "dicts"

    def is_allowed(self):
        recipe, setting = self
        is_update, is_mapped = setting.route == "update", setting.across in MAPPED
        refused = (
            not recipe.is_allowed(),
            is_update and (recipe.needs_step or setting.has_grad_scale),
            is_update and (setting.metrics or setting.blind_to),
            is_update and setting.on_host == "weights and state",
            setting.sum != "apply_updates" and (not is_update or setting.holder == "NNX"),
            setting.metrics and (setting.holder, setting.route) == ("NNX", "value_and_step"),
            setting.blind_to == "name stacks"
            and "marks" in recipe.optimizer,  # It raises an error.
            setting.has_grad_scale and recipe.has_any("loss scale"),
            self._has_impossible_mishap(),
            # Only gradients that are alike in all layers make the forecast nearly exact.
            self.may_forecast and setting.gradients != "dense",
            setting.is_compact and self._cannot_be_compact(),
            setting.across == "shards" and self._cannot_be_sharded(),
            is_mapped and (setting.on_host or setting.holder == "NNX"),
            setting.period != 3 and not self.is_long,
            setting.gradients == "products" and setting.layout not in ("scanned", "unscanned"),
            # Optax cannot keep a sum of its own in host memory.
            setting.on_host and recipe.has_any("MultiSteps"),
            setting.on_host and is_update and recipe.has_any("ema"),
            # JAX refuses a scan over an axis that an explicit mesh splits.
            (setting.layout, setting.across) == ("axis 1", "explicit"),
        )
        return not any(refused)

    def features(self):
        """Each option's value, and the combinations in which small steps are most easily lost."""
        recipe, setting = self
        found = {(k, getattr(recipe, k)) for k in RECIPE_OPTIONS}
        found |= {(k, getattr(setting, k)) for k in SETTING_OPTIONS}
        found |= {("wrapper", name) for name in recipe.wrappers}
        found |= {("compact", setting.gradients)} if setting.is_compact else set()
        is_forecast = self.may_forecast and recipe.wrappers == ("one pass",)
        found |= {"forecast"} if is_forecast and not recipe.is_guarded else set()
        is_exposed = recipe.optimizer.startswith("adam") and recipe.storage == "master"
        if recipe.is_slow and is_exposed and {*recipe.wrappers} <= {*FACTORS, "ema"}:
            is_seen = setting.sum == "apply_updates"
            if not recipe.wrappers and setting.route == "update":
                found.add(("small steps", setting.sum))
            elif len(recipe.wrappers) == 1 and "schedule" not in recipe.wrappers:
                found.add(("small steps", setting.route == "update", is_seen, *recipe.wrappers))
        return found


MAPPED = ("replicas", "shards", "vmap")


def drawn(generator, recipe=None):
    """Each option in turn takes a value that goes with those before it."""
    draw = Draw(recipe or Recipe(), Setting())

    def choose(part, name, values):
        changed = [dataclasses.replace(getattr(draw, part), **{name: x}) for x in values]
        choices = [draw._replace(**{part: x}) for x in changed]
        return generator.choice([x for x in choices if x.is_allowed()])

    if recipe is None:
        for name, values in RECIPE_OPTIONS.items():
            draw = choose("recipe", name, values)
        for _ in range(generator.choice([1, 2, 3, 0])):
            draw = choose("recipe", "wrappers", [(*draw.recipe.wrappers, x) for x in ALL_WRAPPERS])
    for name, values in SETTING_OPTIONS.items():
        draw = choose("setting", name, values)
    return draw


def seeded_share():
    """A few of many seeded draws, which together have all features of those."""
    generator = random.Random(0)
    followers = [(), *((name,) for name in sorted({*FACTORS, "ema"}))]
    exposed = [Recipe(storage="master", is_slow=True, wrappers=x) for x in followers]
    draws = [drawn(generator, recipe) for recipe in [*[None] * 1000, *exposed * 100]]
    features = {draw: draw.features() for draw in draws}
    missing, share = set().union(*features.values()), []
    while missing:
        share.append(max(features, key=lambda draw: len(features[draw] & missing)))
        missing -= features[share[-1]]
    return share
