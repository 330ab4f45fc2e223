"""Credit rules, one per module. A rule's input is one seat across the episodes of one group."""

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import Config
from tiltyard.learner.credit.episode_return import compute_return_advantages
from tiltyard.learner.credit.grpo import compute_grpo_advantages
from tiltyard.learner.credit.return_to_go import compute_return_to_go_advantages
from tiltyard.learner.credit.rule import CreditRule
from tiltyard.learner.credit.running_baseline import compute_running_baseline_advantages
from tiltyard.specs.user_code import UserCode

# Their baseline comes from the group's other episodes, so in a group of one every advantage is 0.
_GROUP_RELATIVE_RULES: dict[str, CreditRule] = {
    "return": compute_return_advantages,
    "return_to_go": compute_return_to_go_advantages,
    "grpo": compute_grpo_advantages,
}
CREDIT_RULES = _GROUP_RELATIVE_RULES | {"running_baseline": compute_running_baseline_advantages}


def load_credit_rules(config: Config, code: UserCode) -> dict[str, CreditRule]:
    """Return the built-in or user-defined rule for each policy's `credit` value.

    Raises `InputError` if a rule is unknown, or needs a larger `rollout.group_size`.
    """
    if config.rollout.group_size < 2 and any(
        policy.credit in _GROUP_RELATIVE_RULES for policy in config.policies.values()
    ):
        raise InputError(
            "An episode learns by comparison with its group. Set rollout.group_size to 2 or more."
        )
    return {
        policy.credit: code.load_function(policy.credit, CREDIT_RULES)
        for policy in config.policies.values()
    }
