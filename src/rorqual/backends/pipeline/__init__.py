"""Pipeline parallelism: each rank of a group holds one stage, a run of the model's layers."""
