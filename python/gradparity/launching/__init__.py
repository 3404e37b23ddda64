"""What runs inside a job that the launcher has started. docs/check.md describes it, and `boot` is where it begins."""
