"""A model as the unsharded run would see it: names, mesh, and the place of each local tensor."""
