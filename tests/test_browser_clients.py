"""Stock clients, unmodified, against a site that runs on the sandbox's loopback."""

import io
import json
import os
import subprocess
import sys
import tarfile

import httpx
import pytest
from support.browser import (
    DRIVER,
    OTHER_SITE,
    SITE,
    Cdp,
    ask,
    attachment,
    cdp_url,
    script,
    start_site,
    url,
)
from support.clients import from_npm, from_pypi
from support.guest import TIMEOUT, run

pytestmark = pytest.mark.any_runtime

FORM = url("<title>Form</title><input type=file><button onclick='document.title=1'>Buy</button>")
FIRST_FILE = "document.querySelector('input').files[0].text()"
WORKER = script("postMessage('from a worker')")
POPUP = url("<title>Popup</title><script>saw = window.early</script>")
RICH = url(
    f"<iframe src='{url('<p>framed', OTHER_SITE)}'></iframe>"
    f"<a id=popup target=_blank href='{POPUP}'>popup</a>"
    f"<a id=file href='{attachment('report.txt', 'figures')}'>file</a>"
)


@pytest.fixture
def sandbox(sandbox):
    start_site(sandbox)
    sandbox.files.write("/home/user/note.txt", "from the sandbox")
    return sandbox


@pytest.mark.parametrize("context", ["default", "new"])
def test_playwright(daemon, sandbox, playwright, context, tmp_path):
    browser = playwright(daemon, sandbox)
    assert [page.url for page in browser.contexts[0].pages] == ["about:blank"]
    context = browser.contexts[0] if context == "default" else browser.new_context()
    context.set_default_timeout(TIMEOUT * 1000)
    context.add_init_script("window.early = true")
    page = context.new_page()
    assert page.goto(f"{SITE}/who").text() == f"{sandbox.sandbox_id} 127.0.0.1"

    page.goto(RICH)
    assert page.frame_locator("iframe").locator("p").inner_text() == "framed"
    for opener in (lambda: page.click("#popup"), lambda: page.evaluate("void open(popup.href)")):
        with context.expect_page() as popup:
            opener()
        popup.value.wait_for_load_state()
        assert popup.value.evaluate("[document.title, saw]") == ["Popup", True]
        popup.value.close()
    with page.expect_worker() as worker:
        said = page.evaluate(
            "u => new Promise(r => new Worker(u).onmessage = e => r(e.data))", WORKER
        )
    assert (said, worker.value.evaluate("1 + 1")) == ("from a worker", 2)
    with context.expect_event("serviceworker") as worker:
        page.evaluate("u => navigator.serviceWorker.register(u).then(() => {})", script(""))
    assert worker.value.evaluate("location.origin") == SITE

    with page.expect_download() as download:
        page.click("#file")
    assert download.value.suggested_filename == "report.txt"
    assert sandbox.files.read(str(download.value.path())) == "figures"

    context.add_cookies([{"name": "ours", "value": "1", "url": SITE}])
    page.goto(url("", Set_Cookie="theirs=2"))
    assert page.goto(f"{SITE}/cookie").text() == "ours=1; theirs=2"
    assert {cookie["name"] for cookie in context.cookies()} == {"ours", "theirs"}
    context.clear_cookies()
    assert context.cookies() == []

    context.route("**/fake", lambda route: route.fulfill(body="intercepted"))
    assert page.goto(f"{SITE}/fake").text() == "intercepted"
    context.grant_permissions(["geolocation"])
    context.set_geolocation({"latitude": 12, "longitude": 34})
    locate = "new Promise(r => navigator.geolocation.getCurrentPosition(p => r(p.coords.latitude)))"
    assert page.evaluate(locate) == 12

    page.goto(FORM)
    # Over CDP, Playwright sends the content of a file that is beside it.
    (tmp_path / "local.txt").write_text("from outside")
    page.set_input_files("input", tmp_path / "local.txt")
    assert page.evaluate(FIRST_FILE) == "from outside"
    page.set_viewport_size({"width": 400, "height": 300})
    picture = page.screenshot()
    assert (picture[1:4], int.from_bytes(picture[16:20])) == (b"PNG", 400)
    assert page.pdf().startswith(b"%PDF")
    assert (
        context.new_cdp_session(page).send("Page.getFrameTree")["frameTree"]["frame"]["url"] == FORM
    )

    # A second client finds the default context's pages, and opens its own beside the first.
    second = playwright(daemon, sandbox)
    second.contexts[0].new_page().goto(url("second"))
    browser.contexts[0].new_page().goto(url("first"))
    browser.close()
    second.close()
    left = {page.url for page in playwright(daemon, sandbox).contexts[0].pages}
    assert left - {FORM} == {"about:blank", url("first"), url("second")}


PUPPETEER = """
const [endpoint, rich, form, worker, site] = process.argv.slice(1);
(async () => {
  const browser = await require("puppeteer-core").connect(
    {browserWSEndpoint: endpoint, acceptInsecureCerts: true, protocolTimeout: 0});
  const found = [(await browser.pages()).map(page => page.url())];
  for (const context of [browser.defaultBrowserContext(), await browser.createBrowserContext()]) {
    const page = await context.newPage();
    page.setDefaultTimeout(0);
    await page.goto(rich);
    const framed = await page.frames()[1].$eval("p", p => p.textContent);
    const opened = new Promise(r => page.once("popup", r));
    await page.click("#popup");
    const popup = await opened;
    await popup.waitForFunction("document.title == 'Popup'", {timeout: 0});
    await popup.close();
    const started = new Promise(r => page.once("workercreated", r));
    await page.evaluate(url => void new Worker(url), worker);
    const sum = await (await started).evaluate(() => 1 + 1);

    const session = await browser.target().createCDPSession();
    const saving = {behavior: "allow", downloadPath: "/tmp/got", browserContextId: context.id};
    await session.send("Browser.setDownloadBehavior", {...saving, eventsEnabled: true});
    const saved = new Promise(r =>
      session.on("Browser.downloadProgress", event => event.filePath && r(event.filePath)));
    await page.click("#file");
    const path = await saved;

    await context.setCookie({name: "count", value: String(found.length), domain: "localhost"});
    const cookie = await (await page.goto(site + "/cookie")).text();
    await page.goto(form);
    await (await page.$("input")).uploadFile("/home/user/note.txt");
    const upload = await page.$eval("input", input => input.files[0].text());
    const files = [await page.screenshot(), await page.pdf()];
    const kinds = files.map(it => Buffer.from(it).toString("latin1", 1, 4));
    await page.setRequestInterception(true);
    page.on("request", request => request.respond({body: "intercepted"}));
    found.push([framed, sum, path, cookie, upload, ...kinds, await (await page.goto(site)).text()]);
  }
  found.push(browser.browserContexts().length);
  await browser.close();
  console.log(JSON.stringify(found));
})();
"""


def test_puppeteer(daemon, sandbox):
    command = [DRIVER / "node", "-e", PUPPETEER, cdp_url(daemon, sandbox), RICH, FORM, WORKER, SITE]
    env = {"NODE_PATH": from_npm("puppeteer-core", "26.3.0")}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    rest = ["from the sandbox", "PNG", "PDF", "intercepted"]
    each = [["framed", 2, "/tmp/got/report.txt", f"count={count}", *rest] for count in (1, 2)]
    assert json.loads(done.stdout) == [["about:blank"], *each, 2]
    assert sandbox.files.read("/tmp/got/report.txt") == "figures"


BROWSER_USE = """
import asyncio, json, os, sys, traceback
from browser_use import Browser, Tools
from browser_use.filesystem.file_system import FileSystem

async def main(endpoint, folder, form, rich, first_file):
    browser, tools = Browser(cdp_url=endpoint, downloads_path=folder), Tools()
    await browser.start()

    async def act(action, **params):
        result = await getattr(tools, action)(browser_session=browser, **params)
        assert not result.error, result.error
        return result.extracted_content

    async def index(test):
        nodes = (await browser.get_browser_state_summary()).dom_state.selector_map
        return next(index for index, node in nodes.items() if test(node))

    await act("navigate", url=form)
    await act("click", index=await index(lambda node: node.tag_name == "button"))
    field = await index(lambda node: node.tag_name == "input")
    files = {"file_system": FileSystem(folder), "available_file_paths": []}
    await act("upload_file", index=field, path="/home/user/note.txt", **files)
    found = [await act("evaluate", code=code) for code in ("document.title", first_file)]
    await act("navigate", url=rich, new_tab=True)
    await act("click", index=await index(lambda node: node.attributes.get("id") == "file"))
    await act("click", index=await index(lambda node: node.attributes.get("id") == "popup"))
    state = await browser.get_browser_state_summary()
    await browser.stop()
    print(json.dumps([*found, len(state.tabs), state.screenshot[:5]]))

try:
    asyncio.new_event_loop().run_until_complete(main(*sys.argv[1:]))
except Exception:
    # It would otherwise reconnect for ever.
    traceback.print_exc()
    os._exit(1)
"""


def test_browser_use(daemon, sandbox, tmp_path):
    quiet = ("ANONYMIZED_TELEMETRY", "BROWSER_USE_CLOUD_SYNC", "BROWSER_USE_VERSION_CHECK")
    env = dict.fromkeys(quiet, "false") | {"HOME": tmp_path, "TMPDIR": tmp_path, "no_proxy": "*"}
    env["PYTHONPATH"] = from_pypi("browser-use==0.13.14")
    arguments = [ask(daemon, sandbox).json()["httpUrl"], tmp_path, FORM, RICH, FIRST_FILE]
    command = [sys.executable, "-Sc", BROWSER_USE, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == ["1", "from the sandbox", 3, "iVBOR"]
    assert sandbox.files.read(f"{tmp_path}/report.txt") == "figures"


IN_GUEST = """
(async () => {
  const {chromium} = require("./package");
  const browser = await chromium.connectOverCDP(process.env.BROWSER_CDP_URL, {timeout: 0});
  const [page] = browser.contexts()[0].pages();
  page.setDefaultTimeout(0);
  await page.goto(process.env.RICH);
  const [download] = await Promise.all([page.waitForEvent("download"), page.click("#file")]);
  await download.saveAs("kept.txt");
  await browser.close();
})();
"""


def test_playwright_inside_the_guest_shares_the_browser_with_one_outside(daemon, sandbox, cdp):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(
            DRIVER / "package", "package", filter=lambda it: None if "vite" in it.name else it
        )
    sandbox.files.write("playwright.tar", packed.getvalue(), request_timeout=TIMEOUT)
    sandbox.files.write("main.js", IN_GUEST)
    assert (
        run(sandbox, "tar xf playwright.tar && node main.js && cat kept.txt", envs={"RICH": RICH})
        == "figures"
    )
    assert list(cdp(daemon, sandbox).pages().values()) == [RICH]

    listed = json.loads(run(sandbox, 'curl -sS "$BROWSER_CDP_URL/json/list"'))
    assert [entry["url"] for entry in listed if entry["type"] == "page"] == [RICH]
    assert "may not" in run(
        sandbox, 'curl -sS -H "Origin: http://a.org" "$BROWSER_CDP_URL/json/list"'
    )


def test_the_endpoint_describes_itself_and_takes_only_its_own_token(daemon, sandbox):
    urls = ask(daemon, sandbox).json()
    with httpx.Client(base_url=urls["httpUrl"], trust_env=False, timeout=TIMEOUT) as http:
        version, (page,) = http.get("/json/version").json(), http.get("/json/list").json()
        assert http.get("/json/new").status_code == 404
        wrong = http.get(f"{os.path.dirname(urls['httpUrl'])}/{'0' * 32}/json/list")
    assert (wrong.status_code, "no browser" in wrong.json()["message"]) == (404, True)
    assert version["Browser"].startswith("HeadlessChrome/")

    whole, one = Cdp(version["webSocketDebuggerUrl"]), Cdp(page["webSocketDebuggerUrl"])
    with whole.socket, one.socket:
        one.call("Page.navigate", url=f"{SITE}/who")
        assert one.evaluate(None, "location.href") == f"{SITE}/who"
        assert whole.pages() == {page["id"]: f"{SITE}/who"}
        whole.call("Target.closeTarget", targetId=page["id"])
        list(one.socket)
        assert one.socket.close_reason == "the page has closed"
    assert ask(daemon, sandbox, headless=True).status_code == 501
