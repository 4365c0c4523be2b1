# Resources per job. Any launcher key can be set, as in hydra.launcher.partition=gpu.
_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher
gres: gpu:1
cpus_per_task: 8
mem_gb: 64
timeout_min: 240
max_num_timeout: 3  # A requeued job resumes from its last cache shard.
array_parallelism: 16
