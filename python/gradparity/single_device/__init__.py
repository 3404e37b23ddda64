"""Makes a script that runs as one process compute the step of the job's many. docs/check.md describes how.

`replay` takes the job's microbatches one by one, each with its own shapes and generator states, and so with the job's
own roundings. `weighing` says what each counts for on one device, and `noise` measures what is left of rounding.
"""
