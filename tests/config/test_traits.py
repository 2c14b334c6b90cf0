from typing import Annotated

import pytest

from nemo_kd.config.keys import Section, Trait, UsedBy, fixed_settings, has_effect, has_trait, public_values
from nemo_kd.config.schema import RunConfig


class NewKeys(Section):
    plain: str = "text"
    file: Annotated[str, Trait.INPUT, UsedBy.TRAIN] = "a.txt"


class Later(RunConfig):
    bare: NewKeys = NewKeys()
    free: Annotated[NewKeys, Trait.MAY_CHANGE, UsedBy.ALL] = NewKeys()


def test_a_key_that_declares_nothing_is_fixed_private_and_for_training_alone():
    assert "bare.plain" in fixed_settings(Later())
    assert "bare.plain" not in public_values(Later()) and "bare.plain" not in dict(Later().paths())
    assert not any(has_effect(Later, "bare.plain", job) for job in ("record", "evaluate", "generate"))


def test_a_key_has_its_sections_traits_and_may_name_its_own_jobs():
    assert not {"free.plain", "free.file"} & fixed_settings(Later()).keys()
    assert Later().with_paths(lambda _, path: f"/{path}").paths() == [("bare.file", "/a.txt"), ("free.file", "/a.txt")]
    assert has_effect(Later, "free.plain", "generate") and not has_effect(Later, "free.file", "generate")


def test_an_entry_has_the_traits_of_its_mapping():
    assert has_trait(RunConfig, "data.rename.passage", Trait.INHERITED)


@pytest.mark.parametrize(("key", "on_record"), [("recipe", True), ("loss", True), ("data", True), ("pairs", False)])
def test_groups_and_whole_sections(key, on_record):
    assert has_effect(RunConfig, key, "record") == on_record
    assert not has_effect(RunConfig, key, "evaluate")
