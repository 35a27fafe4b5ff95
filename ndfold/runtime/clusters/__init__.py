"""Clusters from configs. `named` is a link to the folder cluster_configs, which it puts in the wheel."""
