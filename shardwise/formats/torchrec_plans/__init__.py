"""Every conversion between Shardwise's plans and TorchRec's.

`reading` turns every form into one record, `TorchRecPlan`. `placing` matches that record to a
model's tables, and `job` takes a model and a cluster from it where the user gives none.
`settings` holds what the job has switched on. Only `objects`, which makes and reads TorchRec's live
objects, imports torch.
"""
