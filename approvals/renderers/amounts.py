"""Monetary amounts. They are never rounded."""

import re
from decimal import Decimal

from approvals.renderers.context import RenderContext, UnsupportedValue

NUMBER = re.compile(r"[+-]?[0-9]{1,40}(\.[0-9]{1,40})?")
# ISO 4217 currencies whose minor unit is not one hundredth.
CURRENCIES_BY_EXPONENT = {
    0: "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX UYI VND VUV XAF XOF XPF",
    3: "BHD IQD JOD KWD LYD OMR TND",
    4: "CLF UYW",
}
EXPONENTS = {code: exponent for exponent, codes in CURRENCIES_BY_EXPONENT.items() for code in codes.split()}


def render_amount(value: object, context: RenderContext) -> str:
    options = context.options
    if not isinstance(value, int | float | str | Decimal) or not NUMBER.fullmatch(str(value)):
        raise UnsupportedValue("expected a decimal number")
    if options.currency and not re.fullmatch("[A-Za-z]{3}", options.currency):
        raise UnsupportedValue("expected a three-letter currency code")
    currency = options.currency.upper()
    exponent = options.currency_exponent
    if exponent is None and currency:
        exponent = EXPONENTS.get(currency, 2)
    amount, note = Decimal(str(value)), ""
    if options.minor_units:
        if exponent is None:
            raise UnsupportedValue("an amount in minor units needs a currency")
        # The constructor is exact, whereas arithmetic rounds to the context's precision.
        amount = Decimal(f"{value}E{-exponent}")
        note = f' <span class="muted">sent as {context.format_text(str(value))} in minor units</span>'
    decimal_count = max(exponent or 0, -int(amount.as_tuple().exponent))
    return f"<strong>{context.format_text(f'{amount:,.{decimal_count}f} {currency}'.strip())}</strong>{note}"
