"""Tests in Chromium, on two real training runs. One is watched from before it starts."""

import json
import math
import re
import shutil
from collections import Counter
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer

from support import injection_game
from support.dashboards import serve_in_subprocess
from support.injection_game import INJECTION_SEAT, INJECTION_TEXTS, MARKUP
from support.models import create_byte_tokenizer, create_tiny_model, save_model
from support.runs import make_config, read_log, read_rows, start_command, write_config

pytestmark = [pytest.mark.requires("chromium"), pytest.mark.slow]

TIMEOUT_MS = 600_000
LIVE_RUN_NAME = "seed=1 <b>&[x]'"
PAGES = ("overview", "health", "replays", "league", "system", "compare")


class Tab:
    def __init__(self, page, url):
        self.page, self._url = page, url

    def open_page(self, name, **params):
        self.page.evaluate("document.querySelector('main')?.setAttribute('aria-busy', 'true')")
        self.page.goto(f"{self._url}#/{name}?{urlencode(params, doseq=True)}")
        self.page.wait_for_selector("main[aria-busy=false]")
        return self.page.locator("main")

    @contextmanager
    def expect_navigation(self):
        """Wait until the action in the `with` block has replaced the page."""
        old = self.page.query_selector(".page")
        yield
        old.wait_for_element_state("hidden")


@contextmanager
def open_checked_tab(browser, url, **options):
    """Yield a `Tab`. Fail on any console error and on any request to another host."""
    page, errors = browser.new_page(**options), []
    page.set_default_timeout(TIMEOUT_MS / 10)
    page.on(
        "console",
        lambda message: message.type in ("error", "warning") and errors.append(message.text),
    )
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
    yield Tab(page, url)
    assert page.evaluate("window.ran") is None
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MS / 10)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def server(runs_directory):
    with serve_in_subprocess(runs_directory) as client:
        yield client


@contextmanager
def start_training(config, run_dir, temporary_directory):
    config_path, log = (
        write_config(temporary_directory / "config.toml", config),
        temporary_directory / "log",
    )
    with start_command("train", config_path, "--run-dir", run_dir, log=log) as process:
        try:
            yield process
            process.wait()
        finally:
            process.terminate()
    assert process.returncode in (0, 143), log.read_text()


@pytest.fixture(scope="module")
def live_observations(browser, server, runs_directory, model_dir, tmp_path_factory):
    """What one tab displayed, from an empty directory until the run was stopped."""
    config = make_config(
        model_dir,
        f"{injection_game.__file__}:InjectionGame",
        train={"steps": 10_000, "groups_per_step": 2, "checkpoint_every": 2},
        branching={"kind": "mid_game", "groups_per_trunk": 2},
    )
    observations = {}
    with open_checked_tab(browser, server.url) as tab:
        page = tab.page
        observations["before"] = tab.open_page("").inner_text()
        page.evaluate("window.sameLoad = true")
        with start_training(
            config, runs_directory / LIVE_RUN_NAME, tmp_path_factory.mktemp("live")
        ) as process:
            progress = page.locator(".tile", has_text="Progress").locator("strong")
            expect(progress).to_be_visible(timeout=TIMEOUT_MS)
            observations["state"] = page.locator("#top .state").inner_text()
            observations["tiles"] = page.locator(".tile h3").all_inner_texts()
            expect(progress).not_to_have_text(progress.inner_text())
            # A click on a tab must register even if the header updates between press and release.
            page.get_by_role("link", name="Replays").hover()
            page.mouse.down()
            step = page.locator("#top .status")
            expect(step).not_to_have_text(step.text_content())
            page.mouse.up()
            expect(page).to_have_url(re.compile("#/replays"))
            newest = page.locator(".result code").first
            expect(newest).not_to_have_text(newest.inner_text())
            page.get_by_role("link", name="Overview").click()
            expect(progress).to_be_visible()
            process.terminate()
        expect(page.locator("#top .state")).to_have_text("stopped")
        expect(page.locator(".tile h3").nth(1)).to_have_text("Time trained")
        observations["after"] = page.locator("#top .status").text_content()
        chart = page.get_by_role("img", name="Reward, steps")
        observations["chart"] = chart.get_attribute("aria-label")
        observations["reloaded"] = not page.evaluate("window.sameLoad")
    return observations


@pytest.fixture(scope="module")
def werewolf_run(live_observations, runs_directory, tmp_path_factory):
    """A run of werewolf with all roles and private reasoning, against a league."""
    temporary_directory = tmp_path_factory.mktemp("village")
    model = save_model(
        temporary_directory / "m",
        create_tiny_model(max_position_embeddings=4096),
        create_byte_tokenizer(),
    )
    options = {"wolves": 2, "villagers": 2, "max_days": 1, "think_tokens": 6, "statement_tokens": 6}
    config = make_config(
        model,
        "werewolf",
        game__options=options,
        model__context=4096,
        players={"wolves": "policy:main", "village": ["league:main", "random"]},
        rollout__group_size=2,
        train={"steps": 3, "groups_per_step": 2, "learning_rate": 0.003, "entropy": 0.1},
        league={"every": 1},
        eval={"every": 3, "episodes": 2, "baselines": []},
    )
    with start_training(config, runs_directory / "village", temporary_directory):
        pass
    return runs_directory / "village"


@pytest.fixture
def tab(browser, server, werewolf_run):
    with open_checked_tab(browser, server.url) as tab:
        yield tab


def make_episode_params(run, episode, **extra_params):
    return {"run": run, "step": episode["step"], "id": episode["episode_id"], **extra_params}


def read_turns(run_dir, episode):
    return [
        turn for turn in read_rows(run_dir, "turns") if turn["episode_id"] == episode["episode_id"]
    ]


def get_listed_ids(tab):
    return tab.page.locator(".result code").all_inner_texts()


def test_a_live_run_is_followed_without_reloading(live_observations, runs_directory):
    last = len(read_log(runs_directory / LIVE_RUN_NAME))
    assert "There are no runs" in live_observations["before"]
    assert (live_observations["state"], live_observations["tiles"][1]) == ("running", "Time left")
    assert live_observations["after"] == f"stoppedstep {last}"
    assert live_observations["chart"] == f"Reward, steps 1 to {last}"
    assert not live_observations["reloaded"]


def test_a_chart_has_tooltips_and_links_to_its_replays(tab, werewolf_run):
    chart = tab.open_page("overview", run="village").locator(".chart", has_text="Gradient norm")
    chart.locator("h3 span").hover()
    expect(tab.page.get_by_role("tooltip")).to_contain_text("norm before clipping")
    chart.get_by_role("img").hover()
    value = float(f"{read_log(werewolf_run)[1]['grad_norm/main']:.3g}")
    expect(tab.page.get_by_role("tooltip")).to_have_text(f"Step 2main{value:g}")
    with tab.expect_navigation():
        chart.get_by_role("img").click()
    assert {*get_listed_ids(tab)} == {
        episode["episode_id"]
        for episode in read_rows(werewolf_run, "episodes")
        if episode["step"] == 2
    }


def test_replays_are_filtered_and_opened_and_each_view_has_a_url(tab, werewolf_run):
    page, episodes = tab.page, read_rows(werewolf_run, "episodes")
    tab.open_page("replays", run="village")
    with tab.expect_navigation():
        page.get_by_label("Split").select_option("train")
    with tab.expect_navigation():
        page.get_by_label("Player").select_option("league:main")
    expected = [
        episode
        for episode in episodes
        if any(seat["player"] == "league:main" for seat in episode["seats"])
    ]
    assert 0 < len(expected) < len(episodes)
    assert sorted(get_listed_ids(tab)) == [episode["episode_id"] for episode in expected]
    page.reload()
    expect(page.get_by_label("Player")).to_have_value("league:main")
    with tab.expect_navigation():
        page.locator(".result", has_text=expected[0]["episode_id"]).click()
    turns = read_turns(werewolf_run, expected[0])
    assert page.locator(".turn .who b").all_inner_texts() == [turn["seat"] for turn in turns]
    assert page.locator(".event").count() == len(expected[0]["events"])
    reasoning_count = sum(bool(turn["reasoning"]) for turn in turns)
    assert page.get_by_role("heading", name="Private reasoning").count() == reasoning_count > 0


def test_a_turn_shows_its_exact_prompt_and_its_tokens_probabilities(tab, werewolf_run):
    episode = read_rows(werewolf_run, "episodes")[0]
    turn = read_turns(werewolf_run, episode)[0]
    first_turn = (
        tab.open_page("episode", **make_episode_params("village", episode)).locator(".turn").first
    )
    first_turn.get_by_text("Prompt and tokens").click()
    first_turn.get_by_text("As the model read it").click()
    prompt = first_turn.locator(".exact details pre").text_content()
    tokenizer = Tokenizer.from_file(str(werewolf_run / "tokenizer/tokenizer.json"))
    assert tokenizer.encode(prompt, add_special_tokens=False).ids == turn["prompt_ids"]
    assert first_turn.locator(".tokens span").count() == len(turn["reply_ids"])
    first_turn.locator(".tokens span").first.hover()
    percentage = re.findall(r"Probability (\S+)%", tab.page.get_by_role("tooltip").inner_text())[0]
    assert float(percentage) == pytest.approx(100 * math.exp(turn["logprobs"][0]), rel=0.05)


def test_switching_seats_removes_other_seats_secrets(tab, werewolf_run):
    episode = read_rows(werewolf_run, "episodes")[0]
    main = tab.open_page("episode", **make_episode_params("village", episode))
    role_lines = [
        f"{seat['seat']} is dealt the role of {seat['role']}." for seat in episode["seats"]
    ]
    assert all(line in main.inner_text() for line in role_lines)
    for seat, seat_line in zip(episode["seats"], role_lines, strict=True):
        with tab.expect_navigation():
            tab.page.get_by_label("Point of view").get_by_role("link", name=seat["seat"]).click()
        html = tab.page.content()
        assert [line for line in role_lines if line in html] == [seat_line]
        assert {*main.locator(".turn .who").all_inner_texts()} <= {seat["seat"]}
        assert not re.search("policy:|league:|advantage", html)


def test_a_seat_is_sent_only_what_werewolf_put_in_its_prompts(server, werewolf_run):
    """The reference is the game's prompts, not the events' audiences."""
    checked_counts = Counter()
    for episode in read_rows(werewolf_run, "episodes"):
        turns = read_turns(werewolf_run, episode)
        for seat in episode["seats"]:
            view = server.get_data(
                "episode", **make_episode_params("village", episode, seat=seat["seat"])
            )
            seat_turns = [turn for turn in turns if turn["seat"] == seat["seat"]]
            assert view.keys() == {"episode_id", "step", "game", "names", "has_turns", "timeline"}
            view_turns = [item for item in view["timeline"] if item["kind"] == "turn"]
            assert [(turn["reply"], turn["reasoning"]) for turn in view_turns] == [
                (turn["reply"], turn["reasoning"]) for turn in seat_turns
            ]
            if not seat_turns:
                continue
            last_prompt = seat_turns[-1]["messages"][-1]["content"]
            for item in view["timeline"][: view["timeline"].index(view_turns[-1])]:
                if item["kind"] == "event" and f"{seat['seat']} reasons in" not in item["text"]:
                    assert item["text"] in last_prompt
                    checked_counts[seat["role"]] += 1
            view_json = json.dumps(view)
            assert {*re.findall(r"(\w+) (?:reasons in private|is dealt)", view_json)} == {
                seat["seat"]
            }
            assert ("pack" in view_json) == (seat["role"] == "wolf")
            assert "the check shows" not in view_json or seat["role"] == "seer"
    assert checked_counts.keys() == {"wolf", "villager", "seer", "witch"}


def test_a_cell_of_the_cross_table_opens_its_games(tab, werewolf_run):
    main = tab.open_page("league", run="village")
    expect(main.locator(".chart", has_text="Rating").get_by_role("img")).to_be_visible()
    game_counts = [
        int(text.split()[0]) for text in main.locator(".cross a small").all_inner_texts()
    ]
    two_player_episodes = [
        episode
        for episode in read_rows(werewolf_run, "episodes", "")
        if len({seat["player"] for seat in episode["seats"]}) == 2
    ]
    assert sum(game_counts) == len(two_player_episodes)
    with tab.expect_navigation():
        main.locator(".cross a").first.click()
    assert len(get_listed_ids(tab)) == game_counts[0]
    assert all("league:main v0" in text for text in main.locator(".sides").all_inner_texts())


def test_one_seed_is_shown_before_and_after_training(tab):
    main = tab.open_page("replays", run="village", split="eval")
    with tab.expect_navigation():
        main.locator(".result").first.click()
    with tab.expect_navigation():
        main.get_by_role("link", name="Before and after").click()
    before, after = main.locator(".twin").all()
    expect(before.locator(".turn").first).to_contain_text("policy:main v0")
    expect(after.locator(".turn").first).to_contain_text("policy:main v3")
    assert (
        before.locator(".event").all_inner_texts()[:6]
        == after.locator(".event").all_inner_texts()[:6]
    )


def test_a_group_is_shown_side_by_side_and_branches_as_a_tree(tab, runs_directory):
    episodes = [
        episode
        for episode in read_rows(runs_directory / LIVE_RUN_NAME, "episodes")
        if episode["step"] == 1
    ]
    branch = max(
        (episode for episode in episodes if episode["parent_episode_id"]),
        key=lambda episode: episode["branch_turn"],
    )
    main = tab.open_page("episode", **make_episode_params(LIVE_RUN_NAME, branch))
    assert (
        main.locator(".turn").count() == 6 > len(read_turns(runs_directory / LIVE_RUN_NAME, branch))
    )
    with tab.expect_navigation():
        main.get_by_role("link", name="Group").click()
    siblings = [episode for episode in episodes if episode["group_id"] == branch["group_id"]]
    advantages = [
        read_turns(runs_directory / LIVE_RUN_NAME, episode)[-1]["advantage"] for episode in siblings
    ]
    cell_texts = main.locator("thead dd:last-child").all_inner_texts()
    numbers = [float(text.replace("\N{MINUS SIGN}", "-")) for text in cell_texts]
    assert numbers == pytest.approx(sorted(advantages, reverse=True), abs=0.01)
    with tab.expect_navigation():
        main.get_by_role("link", name="Branches").click()
    assert (main.locator("a.trunk").count(), main.locator("a.branch").count()) == (1, 8)
    with tab.expect_navigation():
        main.locator("a.trunk text").click()
    expect(main.locator(".title code")).to_have_text(branch["parent_episode_id"])


def test_two_runs_are_compared_with_the_difference_of_their_configs(tab):
    main = tab.open_page("compare", run="village")
    with tab.expect_navigation():
        main.get_by_label(LIVE_RUN_NAME).check()
    chart = main.locator(".chart", has_text="grad_norm/main")
    assert chart.locator(".legend span").all_inner_texts() == ["village", LIVE_RUN_NAME]
    expect(chart.locator("g.line")).to_have_count(2)
    settings = [row.split("\t") for row in main.locator(".differences tr").all_inner_texts()]
    assert ["train.steps", "3", "10000"] in settings
    assert "engine.kind" not in [row[0] for row in settings]


def test_injection_attempts_are_rendered_as_text(tab, runs_directory):
    page, episode = tab.page, read_rows(runs_directory / LIVE_RUN_NAME, "episodes")[0]
    escaped = " ".join(INJECTION_TEXTS).translate({27: "\\x1b", 7: "\\x07", 0x202E: "\\u202e"})
    main = tab.open_page("episode", **make_episode_params(LIVE_RUN_NAME, episode))
    assert main.locator(".reply").first.inner_text() == escaped
    assert main.locator(".event").first.inner_text() == escaped
    main.get_by_text("Prompt and tokens").nth(1).click()
    expect(main.locator(".exact pre").first).to_have_text(MARKUP)
    with tab.expect_navigation():
        main.get_by_role("link", name=INJECTION_SEAT).click()
    expect(main.locator("aside h3")).to_have_text(f"What {INJECTION_SEAT} knew")
    for name in ("group", "tree", *PAGES):
        tab.open_page(name, **make_episode_params(LIVE_RUN_NAME, episode))
        assert page.locator("main img, main script, #forged, #top b").count() == 0
    assert MARKUP in tab.open_page("overview", run=LIVE_RUN_NAME).inner_text()
    tab.open_page("replays", run=LIVE_RUN_NAME, tag=f"kind={INJECTION_TEXTS[2]}")
    with tab.expect_navigation():
        page.get_by_label("Search").fill(INJECTION_TEXTS[2])
        page.keyboard.press("Enter")
    expect(main.locator("mark").first).to_have_text(INJECTION_TEXTS[2])
    assert MARKUP in tab.open_page("episode", run=LIVE_RUN_NAME, id=MARKUP).inner_text()


def test_health_explains_a_fault_and_links_to_its_episodes(tab):
    finding = tab.open_page("health", run=LIVE_RUN_NAME).locator(".finding:has(a[href*=illegal])")
    expect(finding).to_contain_text("What to change")
    with tab.expect_navigation():
        finding.get_by_role("link", name="See the episodes").click()
    assert get_listed_ids(tab)


def test_every_page_fits_a_phone(browser, server, werewolf_run):
    episode = read_rows(werewolf_run, "episodes")[0]
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    with open_checked_tab(browser, server.url, **phone) as tab:
        for name in ("runs", "episode", "group", *PAGES):
            assert (
                "cannot be shown"
                not in tab.open_page(name, **make_episode_params("village", episode)).inner_text()
            )
            assert tab.page.evaluate("document.documentElement.scrollWidth") == 360, name


def test_a_run_that_cannot_be_read_gets_a_message_until_it_can(tab, runs_directory, werewolf_run):
    (runs_directory / "newer").mkdir()
    (runs_directory / "newer/run.json").write_text('{"format_version": 99}')
    assert "Upgrade Tiltyard" in tab.open_page("runs").inner_text()
    assert "Upgrade Tiltyard" in tab.open_page("overview", run="newer").inner_text()
    shutil.copy(werewolf_run / "run.json", runs_directory / "newer")
    expect(tab.page.locator("main")).to_contain_text("No step has finished yet")
    for name in PAGES[1:]:
        assert "cannot be shown" not in tab.open_page(name, run="newer").inner_text()
