"""A traced function as data: compare it, merge it, count its work and rewrite it."""
