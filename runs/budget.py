"""What a model request costs, and how much of an agent's budget is left for the next one."""

from dataclasses import dataclass
from decimal import Decimal

from catalog.models import Agent
from runs.models import Binding, Run

BYTES_PER_TOKEN = 3  # English averages about 4, so this overestimates the token count
MIN_OUTPUT_TOKENS = 16  # OpenAI rejects a lower limit
MILLION = 1_000_000


@dataclass(frozen=True)
class ModelSelection:
    """The binding and the model that receive a request."""

    binding: Binding
    model: str

    def compute_cost(
        self, input_tokens: int, output_tokens: int, cached_tokens: int = 0, cache_write_tokens: int = 0
    ) -> Decimal | None:
        """Return the cost in USD at the binding's price, else at the list price. Return None if neither is known."""
        if price := self.binding.prices.get(self.model):
            return (Decimal(price["input"]) * input_tokens + Decimal(price["output"]) * output_tokens) / MILLION
        if self.binding.provider == Binding.Provider.COMPATIBLE:
            return None
        import genai_prices  # imported lazily: its price tables are large, and most processes never use them

        cached_tokens = min(cached_tokens, input_tokens)  # `input_tokens` includes cache reads and writes
        usage = genai_prices.Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cached_tokens,
            cache_write_tokens=min(cache_write_tokens, input_tokens - cached_tokens),
        )
        try:
            return genai_prices.calc_price(usage, self.model, provider_id=self.binding.provider).total_price
        except LookupError:
            return None

    def compute_run_cost(self, run: Run) -> Decimal:
        """Return the cost of `run` so far. Tokens that were used while no price was known get the current price."""
        if run.cost_usd is not None:
            return run.cost_usd
        return self.compute_cost(run.input_tokens, run.output_tokens) or Decimal(0)


@dataclass(frozen=True)
class RemainingBudget:
    output_tokens: int
    limit_description: str = ""  # the tightest budget, such as "$0.5"; "" for `Binding.max_output_tokens`


def estimate_tokens(text: str) -> int:
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN + 1


def get_remaining_budget(agent: Agent, selection: ModelSelection, run: Run, input_tokens: int) -> RemainingBudget:
    """Return the output tokens left for a request of `input_tokens`. The count is negative if over budget."""
    budgets = [RemainingBudget(selection.binding.max_output_tokens)]
    if agent.max_tokens_per_run:
        remaining_tokens = agent.max_tokens_per_run - run.total_tokens - input_tokens
        budgets.append(RemainingBudget(remaining_tokens, f"{agent.max_tokens_per_run:,} tokens"))
    if agent.max_cost_usd_per_run:
        input_cost = selection.compute_cost(input_tokens, 0) or 0
        output_token_cost = (selection.compute_cost(input_tokens, 1) or 0) - input_cost
        remaining_usd = agent.max_cost_usd_per_run - selection.compute_run_cost(run) - input_cost
        if output_token_cost or remaining_usd < 0:
            budgets.append(
                RemainingBudget(
                    int(remaining_usd / output_token_cost) if remaining_usd >= 0 else -1,
                    f"${agent.max_cost_usd_per_run.normalize():f}",
                )
            )
    return min(budgets, key=lambda budget: budget.output_tokens)
