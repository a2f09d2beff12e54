"""The import hook, the registry, the engine and the settings. Knows no library."""
