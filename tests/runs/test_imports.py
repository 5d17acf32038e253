import subprocess
import sys

from harness.prerequisites import ROOT

LOAD_EVERYTHING = """
import sys, django
django.setup()
import console.urls, runs.tasks
print(sorted({"pydantic_ai", "openai", "anthropic", "genai_prices"} & set(sys.modules)))
"""


def test_a_process_that_asks_no_model_does_not_load_the_model_libraries():
    started = subprocess.run([sys.executable, "-c", LOAD_EVERYTHING], cwd=ROOT, capture_output=True, text=True)

    assert started.stdout.strip() == "[]", started.stderr
