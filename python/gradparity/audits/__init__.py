"""A pin hides any fault in what it hands over, so the reference first holds that against its own.

docs/check.md says what is a finding and what a warning. Each audit adds to its run's `audits`.
"""
