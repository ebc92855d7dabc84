"""Jobs on a Slurm cluster, whose nodes see the project and this Python at the same paths."""
