"""The config's `[wandb]` section."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tiltyard.configs.section import Section

RESERVED_CHARACTERS = "/\\#?%:"


def _validate_name(name: str) -> str:
    if set(name) & set(RESERVED_CHARACTERS):
        raise ValueError(
            f"wandb allows none of {RESERVED_CHARACTERS} in a name. Write the team as "
            "wandb.entity, and only the project as wandb.project."
        )
    return name


WandbName = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_validate_name)]


class WandbConfig(Section):
    project: WandbName | None = None
    """Turns logging to Weights & Biases on, and names the project there."""
    entity: WandbName | None = None
    """The team or user that owns the project. Default: wandb's own setting."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """`offline` writes files for `wandb sync`. Default: wandb's own setting."""
    transcripts: bool = False
    """Also sends sample prompts, private reasoning and replies, and the config's free text."""

    @model_validator(mode="after")
    def _require_project(self) -> Self:
        if (self.entity or self.mode or self.transcripts) and not self.project:
            raise ValueError("nothing is logged without a project. Set wandb.project.")
        return self
