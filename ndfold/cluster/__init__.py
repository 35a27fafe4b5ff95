"""Clusters from configs. `named` holds those that come with ndfold."""
