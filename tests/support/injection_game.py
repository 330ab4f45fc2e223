"""A game in which every recorded text is an injection attempt."""

import asyncio

from tiltyard import Game, Outcome

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></p><b id="forged">'
INJECTION_TEXTS = [
    MARKUP,
    "\x1b[2J\x1b]0;title\x07\u202egnp.exe",
    "'); DROP TABLE episodes; -- %_\\",
    '=HYPERLINK("#","x")+@SUM(1)',
    "{{7*7}} ${window.ran=1} [red]__proto__[/red]",
]
INJECTION_SEAT = "<i>__proto__</i>&seat=x#"


class InjectionGame(Game):
    roles = ("speaker", "heckler")
    default_players = {"heckler": "script:heckle"}
    scripts = {"heckle": lambda request, rng: " ".join(INJECTION_TEXTS)}

    async def play(self, table):
        table.seat("speaker", role="speaker")
        table.seat(INJECTION_SEAT, role="heckler")
        # Limits the step rate of a run that continues until it is stopped.
        await asyncio.sleep(0.2)
        table.chance(MARKUP, [MARKUP])
        for _ in range(3):
            heckler_reply = await table.ask(INJECTION_SEAT, MARKUP)
            table.log(heckler_reply.text)
            reply = await table.ask("speaker", MARKUP, choices=[MARKUP[:12], "=1+1"])
            table.reward("speaker", reply.text == "=1+1", MARKUP, illegal=True, details=MARKUP)
        return Outcome(metrics={MARKUP: 1}, tags={"kind": INJECTION_TEXTS[2]})
