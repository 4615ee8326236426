"""The passes of `plan-axes`, which say what each mesh axis shards, and `propagate-sharding`, which does the rest."""
