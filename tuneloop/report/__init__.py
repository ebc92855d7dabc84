"""One page, with no script and no outside file, that says why a version got its verdict."""
