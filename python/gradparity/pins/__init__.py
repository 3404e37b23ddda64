"""What a reference takes from the run that it is for, so that the two differ only in what is being checked.

Each such thing is a pin, with a module that saves and restores it: `weights`, `optimizer`, `settings`, `batches`,
`rng`, `routing` and `gradients`. `check` saves them as the job runs, and `replay` finds them in the capture.
"""
