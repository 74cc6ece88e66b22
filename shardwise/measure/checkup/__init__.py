"""What `shardwise check-gpus` runs: a first trial of a machine, with a result for a bug report.

checks    lists the checks, gives each its ranks, and collects what came of them
rows      checks and times the exchange of distinct rows, with torch alone
tables    checks sharded tables, which takes FBGEMM and TorchRec
"""
