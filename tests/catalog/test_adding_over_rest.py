from tests.support.mcp_servers import Upstream, build_tool


def test_a_code_and_an_address_are_enough(acme, settings):
    with Upstream([build_tool("search", "read")]) as crm:
        settings.OPEN_ADDRESSES = [crm.url]
        admin = acme.api("admin")

        admin.post("servers", json={"code": "crm", "address": crm.url}).raise_for_status()

        assert [change["tool"] for change in admin.get("servers/crm/changes").json()["items"]] == ["crm.search"]
