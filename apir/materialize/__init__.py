"""Giving a model its values shard by shard: initialization, and the deferred filling of models on the meta device."""
