"""The live page in a real browser, against live runs. What a button does is seen from the motor's side."""

import csv
import io
import os
import re
import signal
import sys
import urllib.error
import urllib.request

import pytest
from browsers import chromium
from commands import call
from fakes import wait_until
from run_files import stored_rows
from scenes import MARKUP
from selenium.webdriver import ActionChains, Keys

import alf_async as alf

pytest.importorskip("starlette")

SLIDE = "import scenes", "create_environment.env_name = 'scenes:Slide-v0'"
GUARDED = *SLIDE, "TrainerConfig.is_unsafe = @is_at_step_30", "TrainerConfig.fallback_policy = @steady"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as made:
        yield made


class Page:
    def __init__(self, driver, runs, width=1280):
        self.driver, self.run = driver, driver.execute_script
        self.server = runs.start(
            [sys.executable, "-m", "alf_async.watch", f"--root_dir={runs.root_dir}", "--port=0"]
        )
        self.link = re.search(
            r"http\S+", self.server.wait_for(lambda: "http" in self.server.output, "a link").output
        )[0]
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
        driver.get("about:blank")
        driver.get_log("browser")
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        driver.get(self.link)

    def text(self, selector):
        return "\n".join(
            self.run("return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)
        )

    def shows(self, selector, pattern):
        try:
            wait_until(lambda: re.search(pattern, self.text(selector)), pattern, 60)
        except AssertionError:
            pytest.fail(f"{selector} shows {self.text(selector)!r}, and not {pattern!r}")
        return self

    def click(self, selector):
        element = "document.querySelector(arguments[0])"
        wait_until(lambda: self.run(f"return {element} && !{element}.disabled", selector), selector)
        self.run(f"{element}.scrollIntoView({{block: 'center'}})", selector)
        self.driver.find_element("css selector", selector).click()
        return self

    def type(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()
        return self

    def has_done(self, word):
        return self.shows("#presses li:first-child", f"{word}: done")

    def get(self, path):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(path).read()

    def save_picture(self, name):
        if folder := os.environ.get("ALF_ASYNC_SCREENSHOTS"):
            self.driver.save_screenshot(f"{folder}/{name}.png")


@pytest.mark.parametrize("by", ["button", "key"])
def test_each_button_and_key_is_carried_out_and_none_starts_the_plant_by_accident(driver, runs, by):
    run = runs.train(*SLIDE, env={"episode": 10**9}, unroll_step_interval=0.02).wait_for_steps(20)
    page = Page(driver, runs).shows("#state", "^moving$").shows("#driver", "driven by the policy")
    keys = {"pause": " ", "resume": "r", "checkpoint": "c", "rollback": "b", "success": "y", "failure": "n"}
    keys |= {"unmark": "u", "stop": Keys.ESCAPE}
    assert os.sched_getaffinity(page.server.process.pid) == os.sched_getaffinity(run.process.pid)

    def press(word):
        return page.type(keys[word]) if by == "key" else page.click(f"[data-word={word}]")

    def confirm():
        wait_until(lambda: not page.run("return yes.disabled"), "the confirmation")
        return page.type(Keys.ENTER) if by == "key" else page.click("#yes")

    press("success").has_done("success").shows("#episodes", "success, by a mark")
    run.wait_for_steps(run.steps + 100)
    press("failure").has_done("failure")
    press("unmark").has_done("unmark")
    assert [mark for mark in stored_rows(run.root_dir)["mark"] if mark] == [1]
    press("checkpoint").has_done("checkpoint")
    (kept,) = run.root_dir.glob("checkpoints/kept-*.pt")

    press("pause").has_done("pause").shows("#state", "^paused$").shows("#detail", "stopped safely")
    events = run.log.events()
    page.run(
        "for (const each of [...Array(2).fill(document.querySelector('[data-word=resume]')), yes, cancel])"
        " each.click()"
    )
    press("resume")
    wait_until(lambda: not page.run("cancel.focus(); return yes.disabled"), "the confirmation")
    page.type(Keys.ENTER, Keys.ENTER, " ").has_done("pause")
    press("rollback").run("to.value = arguments[0]", kept.name)
    confirm().has_done("rollback")
    assert (run.log.events(), events[-1], "resume" in page.text("#presses")) == (events, "safe_stop", False)

    late = b'{"word": "resume", "seen": 1}'
    page.get(urllib.request.Request(page.link + "press", late, {"content-type": "application/json"}))
    page.shows("#presses li:first-child", "resume: not done\nThe page was out of touch")
    assert run.log.events() == events

    press("resume")
    confirm().has_done("resume").shows("#state", "^moving$")
    run.wait_for_steps(run.steps + 5)
    press("resume")  # An open question does not stand in the way of a stop.
    press("stop").has_done("stop").shows("#state", "^stopped$")
    assert run.finish().log.events()[-2:] == ["safe_stop", "close"]
    assert run.summary["rollbacks"] == 1
    press("pause").shows("#presses li:first-child", "pause: not done\nThe run is over")
    assert driver.get_log("browser") == []


def test_it_says_when_it_is_out_of_touch_and_follows_a_restart(driver, runs):
    run = runs.train().wait_for_steps(20)
    page = Page(driver, runs).shows("#state", "^moving$")
    for frozen, cause in [(run, "busy or frozen"), (page.server, "lost the watch command")]:
        frozen.process.send_signal(signal.SIGSTOP)
        page.shows("#state", "out of touch").shows("#detail", cause)
        run.wait_for_steps(run.steps + 20)
        frozen.process.send_signal(signal.SIGCONT)
        page.shows("#state", "^moving$")
    run.kill()
    page.shows("#state", "may still be moving").save_picture("in_doubt")
    run = runs.train(env={"fault": "raise@safe_stop"})
    page.shows("#state", "^moving$").click("#stop").shows(
        "#presses", "stop: not done(.|\n)*MAY STILL BE MOVING"
    )
    page.shows("#state", "may still be moving").shows("#warnings", "too hot")
    run = runs.train().wait_for_steps(20)
    page.server.kill()
    page.shows("#state", "out of touch").click("#stop").shows(
        "#presses", "stop: not done\nIt may not have reached"
    )
    run.wait_for_steps(run.steps + 20)


def test_on_a_phone_a_handover_is_one_click_away_and_text_stays_text(driver, runs):
    settings = {"info_limits": {"age": (0, 44)}, "num_env_steps": 240}
    run = runs.train(*GUARDED, env={"key": MARKUP}, **settings).finish()
    page = Page(driver, runs, width=360).shows("#state", "^stopped$").shows("#figures", "handovers 5")
    page.shows("#warnings", "has left its limits").shows("#kinds", "Handovers 5\\s*Violations 4")
    page.click("[name=violations]").shows("#moment", "^Step 45,")
    page.click("[name=handovers]").shows("#moment", "^Step 30,").shows("#episode-title", "Episode 4")
    page.click("#episodes tr:last-child").shows("#episode-title", "Episode 0").shows("#moment", "^Step 30,")
    page.run("scrub.focus()")
    page.type(Keys.RIGHT).shows("#moment", "^Step 31, .* driven by the fallback").shows(
        "#plots p", "action -50"
    )
    left_edge = """const image = document.querySelector('#frames img');
        const canvas = new OffscreenCanvas(32, 24).getContext('2d');
        if (!image.naturalWidth) return -1; canvas.drawImage(image, 0, 0);
        return canvas.getImageData(0, 12, 32, 1).data
            .findIndex((value, at) => at % 4 == 0 && value > 150) / 4"""
    wait_until(lambda: page.run(left_edge) == 7, "the frame of step 31")
    page.click("#events button:last-child").shows("#moment", "^Step 50,")
    wait_until(lambda: page.run(left_edge) == 12, "the last frame")
    page.save_picture("phone")

    assert page.run("return document.documentElement.scrollWidth") <= 360
    page.run("scrollTo(0, 1e6)")
    assert (
        page.run(
            "const b = document.getElementById('stop').getBoundingClientRect();"
            "return document.elementFromPoint(b.x + 9, b.y + 9).id"
        )
        == "stop"
    )
    assert (
        MARKUP in page.text("#plots b")
        and page.run("return document.querySelectorAll('img[onerror]').length") == 0
    )
    header, *lines = csv.reader(io.StringIO(page.get(page.run("return csv.href")).decode("utf-8-sig")))
    assert not [name for name in header if not name[0].isalpha()]
    assert [float(line[header.index(f"observation/{MARKUP}")]) for line in lines] == [
        step / 100 for step in range(51)
    ]

    page.click("[data-mark=failure]").has_done("failure").shows("#kinds", "Failures 1")
    assert stored_rows(run.root_dir)["mark"].nonzero()[0].tolist() == [50]
    assert all(
        each["name"].startswith((page.link, "blob:"))
        for each in page.run("return performance.getEntriesByType('resource')")
    )
    assert driver.get_log("browser") == []


def test_it_shows_a_collection_and_a_player(driver, runs):
    run = runs.train(*SLIDE, env={"episode": 10**9}, num_env_steps=60, unroll_step_interval=0.02).finish()
    player = runs.start([sys.executable, "-m", "alf_async.play", "--root_dir=root"])
    page = (
        Page(driver, runs)
        .shows("#state", "^moving$")
        .shows("#learning-title", "Playing")
        .shows("#driver", "step \\d\\d")
    )
    page.type("y").has_done("success").shows("#figures", "success in the last 1 100%").shows(
        "#returns", "success"
    )
    page.click("#stop").has_done("stop").shows("#state", "^stopped$")
    assert "Episode 1: return" in player.finish().output and run.log.events()[-2:] == ["safe_stop", "close"]

    with pytest.raises(alf.AlfError, match="A player came last"):
        call("control", "unmark", root_dir=run.root_dir)
    page.server.kill()
    player = runs.start([sys.executable, "-m", "alf_async.play", "--root_dir=root"])
    player.wait_for(lambda: run.log.events()[-1] == "step", "it moves").kill()
    Page(driver, runs).shows("#state", "may still be moving")

    runs.root_dir = runs.folder / "shown"
    flags = "--conf=run0.gin", "--root_dir=shown", "--conf_param=TrainerConfig.num_env_steps=0"
    run = runs.start(
        [sys.executable, "-m", "alf_async.collect", *flags, "--conf_param=TrainerConfig.base_policy=@steady"]
    )
    run.wait_for(lambda: any(run.root_dir.glob("experience/*.npy")), "rows")
    page = (
        Page(driver, runs, width=360)
        .shows("#driver", "driven by the base")
        .shows("#commands", "action-100100-50")
    )
    wait_until(
        lambda: page.run("return document.querySelector('#cameras img').naturalWidth") == 32, "the camera"
    )
    page.type("y").has_done("success").shows("#episodes", "success").save_picture("collection")
    sizes = "return [document.querySelector('.track').offsetWidth, returns.offsetHeight, innerWidth]"
    track, curve, width = page.run(sizes)
    assert track >= 80 and curve >= 200 and width <= 360
    call("control", "stop", root_dir=run.root_dir)


def test_only_the_page_itself_is_let_in(driver, runs):
    run = runs.train().wait_for_steps(20)
    page = Page(driver, runs).shows("#state", "^moving$")
    front, token = page.link.rstrip("/").rsplit("/", 1)
    as_json = {"content-type": "application/json"}
    for path, headers, code in [
        ("/", None, 403),
        ("/now", None, 403),
        (f"/{token[:-1]}/page.css", None, 403),
        ("/%C3%A9/press", as_json, 403),
        (f"/{token}/press", {"content-type": "text/plain"}, 403),
        (f"/{token}/press", {**as_json, "sec-fetch-site": "same-site"}, 403),
        (f"/{token}/../summary.json", None, 404),
        (f"/{token}/episode/999", None, 404),
        (f"/{token}/episode/0/frame", None, 404),
        (f"/{token}/episode/0?place=-1", None, 400),
    ]:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            page.get(urllib.request.Request(front + path, headers and b'{"word": "stop"}', headers or {}))
        assert refusal.value.code == code, path

    (other := runs.folder / "other_site.html").write_text(
        f"<iframe src='{page.link}' onload='document.title=1'></iframe>"
    )
    driver.get(other.as_uri())
    attack = """const [link, done] = arguments, body = '{"word": "stop"}', method = 'POST';
        Promise.allSettled([fetch(link + 'press', {method, body, mode: 'no-cors'}),
            fetch(link + 'press', {method, body, headers: {'content-type': 'application/json'}})
        ]).then(done)"""
    driver.execute_async_script(attack, page.link)
    driver.switch_to.frame(0)
    assert page.text("#stop") == ""
    driver.switch_to.default_content()
    assert b'"presses": []' in page.get(page.link + "now")
    assert "Asked from outside" not in run.wait_for_steps(run.steps + 50).output
