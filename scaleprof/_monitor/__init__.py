"""Records device readings alone, with no sampling of lines."""
