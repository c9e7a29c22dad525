"""Finds the profile that `--profile` names. Imports no numpy: the simulated engine uses it."""

from epd_core.profiles import Profile, ProfileError, find_profile
from epd_lab.errors import InputError


def load_profile(name_or_path: str) -> Profile:
    try:
        return find_profile(name_or_path)
    except ProfileError as error:
        raise InputError(str(error)) from None
