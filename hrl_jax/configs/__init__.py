"""Presets. Each module's get_config() is what --config=NAME loads."""
