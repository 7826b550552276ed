"""Settings: their model, the types of their values, and how they are read."""

from kvpool.config.loading import load_settings
from kvpool.config.settings import Settings
from kvpool.config.values import Count, Name, Seconds, SettingsSection, Size, format_size, parse_size

__all__ = [
    "Count",
    "Name",
    "Seconds",
    "Section",
    "Settings",
    "SettingsSection",
    "Size",
    "format_size",
    "load_settings",
    "parse_size",
]

# The names of release 0.1.0.
Section = SettingsSection
