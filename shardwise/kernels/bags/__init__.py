"""TorchRec's exchanges, unpatched, and the only package that reads their private names.

awaitables    public names for the one method that TorchRec's awaitables leave to subclasses
exchange      a sharding type's exchanges of ids and outputs, around this rank's kernels
collisions    TorchRec's sharded collision maps
stock         the tables of a plain `DistributedModelParallel`, and what TorchRec's tools expect
"""
