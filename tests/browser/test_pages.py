"""Every page, as a reader's browser shows it."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

PHONE, DESKTOP = {"width": 400, "height": 800}, {"width": 1280, "height": 900}
BROKEN_FORMULAS = r"""() => {
  const broken = [...document.querySelectorAll(".math")].filter((formula) =>
    !formula.querySelector("mjx-container") || formula.querySelector('merror, [mathcolor="red"]'));
  const prose = document.querySelector("main").cloneNode(true);
  prose.querySelectorAll("pre, code, script, .math, .cell_output").forEach((node) => node.remove());
  const leftovers = prose.textContent.match(/.{0,30}(\$|\\[a-z(]|\{\w+\}`).{0,30}/g) ?? [];
  return [...broken.map((formula) => formula.textContent), ...leftovers];
}"""
BEHEADED_FORMULAS = """() => [...document.querySelectorAll("div.math mjx-container")]
  .filter((f) => f.getBoundingClientRect().left < f.parentNode.getBoundingClientRect().left - 1)
  .map((formula) => formula.textContent)"""
MISSING_IMAGES = "() => [...document.images].filter((i) => !i.naturalWidth).map((i) => i.src)"
LINKS = "links => links.map((a) => new URL(a.getAttribute('href'), document.baseURI).href)"
UNFOLD = """() => {
  document.querySelectorAll("main details").forEach((node) => (node.open = true));
  document.querySelectorAll(".toggle-hidden").forEach((n) => n.classList.remove("toggle-hidden"));
}"""
# axe takes time for each element: thin out formulas, and keep one code token of each colour.
THIN_OUT = """() => {
  const seen = new Set();
  for (const node of document.querySelectorAll("mjx-container")) node.textContent = "x";
  for (const code of document.querySelectorAll("pre")) {
    const kept = [...code.children].filter((n) => !seen.has(n.className) && seen.add(n.className));
    code.replaceChildren(...kept, code.textContent);
  }
  window.dispatchEvent(new Event("resize"));
}"""
# The theme makes what scrolls focusable a moment after a resize.
SETTLED = """() => [...document.querySelectorAll('article [tabindex="-1"]')]
  .every((node) => node.scrollWidth <= node.clientWidth)"""


@cache
def anchors(path):
    return set(re.findall(r' id="([^"]+)"', path.read_text(encoding="utf-8")))


def is_dead(link):
    parts = urlsplit(link)
    if parts.scheme != "file":
        return False
    path, anchor = Path(url2pathname(parts.path)), unquote(parts.fragment)
    return not path.is_file() or (bool(anchor) and anchor not in anchors(path))


def serious_findings(page):
    found = Axe().run(page, options={"resultTypes": ["violations"], "preload": False})
    return [
        f"{violation['id']}: {node['html'][:150]} {node['failureSummary']!r}"
        for violation in found.response["violations"]
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"][:3]
    ]


def test_a_page_is_whole_and_legible(visit, name):
    page = visit(name)
    page.add_style_tag(content="*, *::before { transition: none !important; }")
    page.evaluate(UNFOLD)
    assert page.evaluate(BROKEN_FORMULAS) == []
    assert page.evaluate(MISSING_IMAGES) == []
    assert list(filter(is_dead, page.eval_on_selector_all("a[href]", LINKS))) == []
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.evaluate(BEHEADED_FORMULAS) == []

    page.evaluate(THIN_OUT)
    page.wait_for_function(SETTLED)
    assert not (found := serious_findings(page)), "\n".join(found)
    page.set_viewport_size(DESKTOP)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert not (found := serious_findings(page)), "\n".join(found)


def test_these_checks_notice_a_spoilt_page(visit, site):
    page = visit("index.html")
    page.evaluate(r"""async () => {
      const spoilt = '<span class="math">\\(\\nonsense\\)</span><span class="math">\\(x^\\)</span>';
      document.querySelector("article").insertAdjacentHTML("beforeend", spoilt + "<img>");
      await MathJax.typesetPromise();
    }""")
    assert len(page.evaluate(BROKEN_FORMULAS)) == 2
    assert page.evaluate(MISSING_IMAGES)
    assert any("image-alt" in finding for finding in serious_findings(page))
    assert is_dead(f"{page.url}#nowhere") and is_dead((site / "nowhere.html").as_uri())


def test_the_menu_opens_on_a_phone(visit):
    page = visit("index.html")
    page.set_viewport_size(PHONE)
    link = page.locator("nav.bd-links a", has_text="Explore the bounds")
    expect(link).not_to_be_in_viewport()
    page.locator("button.primary-toggle:visible").click()
    link.click()
    expect(page.locator("article h1")).to_contain_text("Explore the bounds")


def test_search_finds_a_chapter(visit):
    page = visit("search.html", "?q=Azuma")
    expect(page.locator("#search-results a[href*='lemma_4.html']").first).to_be_visible()


def test_the_map_leads_to_a_result(visit):
    page = visit("index.html")
    page.locator(".result-map a", has_text="Theorem 8").focus()
    page.keyboard.press("Enter")
    expect(page.locator("article h1")).to_contain_text("Theorem 8")
