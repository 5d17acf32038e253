def test_an_admin_adds_a_coding_agent_and_finds_its_recipe(acme, page):
    acme.sign_in(page, "admin", "/servers/")
    page.get_by_role("link", name="Add an MCP server").click()
    page.get_by_role("link", name="In a client").click()
    page.get_by_label("Code", exact=True).fill("laptop")
    page.get_by_label("Claude Code").check()
    page.get_by_role("button", name="Add the server").click()
    page.get_by_role("button", name="Accept all").click()
    page.get_by_role("button", name="Save and allow fewer approvals").click()
    page.get_by_text("Accepted").wait_for()
    acme.sign_in(page, "admin", "/servers/laptop/")
    page.get_by_role("link", name="Connect page").click()
    assert "countersign-hook install claude-code --server laptop" in page.locator("#hook-laptop").inner_text()
    assert "hook-laptop" not in acme.pages("member").get("/connect/").text
