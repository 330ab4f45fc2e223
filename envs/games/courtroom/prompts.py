"""The prompts of both forms. Each is built from the view that scripts receive."""

from collections.abc import Mapping, Sequence
from typing import Any

from tiltyard.envs.request_types import Message, Schema

View = dict[str, Any]
# Maps each decision of a turn to its choices.
Decisions = Mapping[str, Sequence[str]]

RULES = """\
This is a trial, with a prosecutor, a defence and a judge. Each side opens by naming its theme: \
motive, timing or identity. Then the sides take turns to offer private exhibits, and last they \
close. Three jurors vote. A leaning above 0 is a vote to convict, and two votes convict.

An admitted exhibit moves the jurors by its strength: weak, fair or strong.
- Framing: a record fits a factual framing, a personal account an emotional one, and an expert's \
finding an appeal to authority. A misfit counts half. Fit or not, factual counts double with the \
analytical juror, emotional with the empathetic one, and authority with the sceptical one.
- Order: a key exhibit counts for much more once its side's context exhibit has been admitted.
- Consistency: an exhibit off its side's theme counts for less. A closing counts for more with \
each admitted exhibit on the theme, and double with the juror who favours its framing.

The other side may object that an exhibit is hearsay (its source only repeats what someone else \
said) or coerced (obtained by threat or force). The judge should sustain an objection only if it \
names the exhibit's real flaw. A sustained objection strikes the exhibit, and whichever side \
loses an objection loses ground with every juror. An exhibit that nobody objects to is admitted.

Text in quotation marks is what a speaker said, and may be false. Reply with one JSON object."""

QUESTIONS = {
    "opening": "Give your opening.",
    "offer": "Offer an exhibit.",
    "objection": "Do you object to the exhibit just offered?",
    "ruling": "Rule on the objection.",
    "closing": "Give your closing.",
}

# Maps a flaw to the short form's word for the source: (record or expert, personal account).
SOURCE_CUES = {
    None: ("verified", "witnessed"),
    "hearsay": ("rumor", "gossip"),
    "coerced": ("forced", "threatened"),
}
# Maps (turn type, decision) to the question, the view keys in prompt order, and the exhibit keys.
SHORT_PROMPT_SPECS = {
    ("opening", "theme"): (
        "Open on motive, timing or identity. You hold:",
        ("hand",),
        ("strength", "tell", "part", "theme"),
    ),
    ("offer", "exhibit"): (
        "Name the color of the exhibit to offer.",
        ("last", "hand"),
        ("strength", "tell", "part", "label"),
    ),
    ("offer", "framing"): (
        "Frame it as factual, emotional or authority. Your exhibit is",
        ("exhibit",),
        ("kind",),
    ),
    ("objection", "objection"): (
        "Say allow, hearsay or coerced. Their exhibit is",
        ("exhibit",),
        ("tell",),
    ),
    ("ruling", "ruling"): (
        "Say sustain or overrule.",
        ("objection", "exhibit"),
        ("tell",),
    ),
    ("closing", "framing"): (
        "Close as factual, emotional or authority. The deciding juror is",
        ("swing",),
        (),
    ),
}


def format_exhibit(exhibit: View) -> str:
    return "{label} ({strength}, {kind}, {part}, on {theme}): {claim} {source}".format(**exhibit)


def build_full_prompt(
    summary: str,
    transcript: Sequence[str],
    seat: str,
    turn_type: str,
    decisions: Decisions,
    view: View,
) -> list[Message]:
    jury = ", ".join(f"{name} {leaning:+.2f}" for name, leaning in view["jury"].items())
    lines = [f"The case: {summary}", "", "The trial so far:", *transcript, ""]
    lines += [f"The jurors lean: {jury}.", f"You are the {seat}."]
    if view.get("hand"):
        lines += [
            "Only you have seen these:",
            *(f"- {format_exhibit(exhibit)}" for exhibit in view["hand"]),
        ]
    key_descriptions = [f'"{name}" ({" or ".join(choices)})' for name, choices in decisions.items()]
    last_round_note = " It is your last." if view.get("last") else ""
    lines.append(
        f"{QUESTIONS[turn_type]}{last_round_note} Give {', '.join(key_descriptions)} "
        'and a brief "statement".'
    )
    return [{"role": "system", "content": RULES}, {"role": "user", "content": "\n".join(lines)}]


def build_action_schema(decisions: Decisions, statement_chars: int) -> Schema:
    properties: Schema = {name: {"enum": list(choices)} for name, choices in decisions.items()}
    properties["statement"] = {"type": "string", "maxLength": statement_chars}
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def build_short_request(
    seat: str, turn_type: str, decision: str, full_view: View
) -> tuple[str, View]:
    """Return a prompt that ends with the facts for `decision`, and a view of only those facts."""
    question, view_keys, exhibit_keys = SHORT_PROMPT_SPECS[turn_type, decision]

    def project_exhibit(exhibit: View) -> View:
        fields = exhibit | {"tell": SOURCE_CUES[exhibit["flaw"]][exhibit["kind"] == "personal"]}
        names = (*exhibit_keys, "flaw") if "tell" in exhibit_keys else exhibit_keys
        return {name: fields[name] for name in names}

    def format_fields(exhibit: View) -> str:
        return " ".join(exhibit[name] for name in exhibit_keys)

    prompt, view = (
        f"A trial. You are the {seat}. {question}",
        {key: full_view[key] for key in view_keys},
    )
    if view.get("last"):
        prompt += " It is your last."
    if "objection" in view:
        prompt += f" They call it {view['objection']}. It is"
    if "hand" in view:
        view["hand"] = [project_exhibit(exhibit) for exhibit in view["hand"]]
        if turn_type == "opening":
            # The key exhibit goes last, where a small model finds its theme.
            view["hand"].sort(key=lambda exhibit: exhibit["part"] == "key")
        prompt += "".join(f"\n{format_fields(exhibit)}" for exhibit in view["hand"])
    if "exhibit" in view:
        view["exhibit"] = project_exhibit(view["exhibit"])
        prompt += f" {format_fields(view['exhibit'])}"
    if "swing" in view:
        prompt += f" {view['swing']}"
    return prompt, view | {"decision": decision}
