"""What a cache holds and where: a token's record, the tiles of records, and the pytree."""
