"""Measures whatever device is present: python -m benchmarks.report"""
