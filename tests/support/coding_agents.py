"""Runs the real Claude Code, Codex and Gemini CLI against a scripted model, in an environment of their own."""

import json
import subprocess
from pathlib import Path

from harness.prerequisites import require_present

NODE_MODULES = Path(__file__).parents[1] / "node_modules"
CODEX_CONFIG = """
model = "gpt-5.5"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{exporter = "none", metrics_exporter = "none"}}
features = {{apps = false, plugins = false}}
model_providers.scripted = {{name = "Scripted", base_url = "{url}/v1", wire_api = "responses", env_key = "MODEL_KEY"}}
"""
GEMINI_SETTINGS = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "tools": {"useRipgrep": False},
}


def find_program(pattern):
    path = next(NODE_MODULES.glob(pattern), None)
    require_present(path, f"tests/node_modules has no {pattern}")
    return str(path)


class CodingAgent:
    def __init__(self, client, directory, model_url):
        self.client, self.home, self.workspace = client, directory / "home", directory / "workspace"
        self.home.mkdir()
        self.workspace.mkdir()
        self.environment = {"PATH": "/usr/bin:/bin", "HOME": str(self.home), "NO_COLOR": "1", "NO_PROXY": "127.0.0.1"}
        self.environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), model_url)
        {"claude-code": self._set_up_claude_code, "codex": self._set_up_codex, "gemini": self._set_up_gemini}[client](
            model_url
        )

    def _set_up_claude_code(self, url):
        self.program = [find_program("@anthropic-ai/claude-code-linux-*/claude")]
        self.prompt_arguments = ["--allowedTools", "Bash,Read,Write,Edit,mcp__countersign", "-p", "Go."]
        switches = ("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER")
        prefixed = ("NONESSENTIAL_TRAFFIC", "OFFICIAL_MARKETPLACE_AUTOINSTALL")
        self.environment |= dict.fromkeys((*switches, *(f"CLAUDE_CODE_DISABLE_{name}" for name in prefixed)), "1")
        self.environment |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "dummy", "ENABLE_TOOL_SEARCH": "false"}

    def _set_up_codex(self, url):
        self.program = [find_program("@openai/codex-linux-*/vendor/*/bin/codex")]
        self.prompt_arguments = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "Go."]
        self.environment["MODEL_KEY"] = "dummy"
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url))

    def _set_up_gemini(self, url):
        self.program = [find_program("node-linux-*/bin/node"), find_program("@google/gemini-cli/bundle/gemini.js")]
        self.prompt_arguments = ["--model", "gemini-2.5-flash", "--approval-mode", "yolo", "-p", "Go."]
        self.environment |= {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "dummy"}
        self.environment |= {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"}
        (self.home / ".gemini").mkdir()
        (self.home / ".gemini/settings.json").write_text(json.dumps(GEMINI_SETTINGS))

    def run_command(self, command):
        return subprocess.run(
            command, cwd=self.workspace, env=self.environment, input="", capture_output=True, text=True, timeout=90
        )

    def run_prompt(self):
        return self.run_command([*self.program, *self.prompt_arguments])
