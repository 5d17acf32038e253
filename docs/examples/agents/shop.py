from decimal import Decimal

from countersign_client.functions import Countersign

countersign = Countersign("shop")


@countersign.tool(side_effects="write")
def refund_order(order_id: int, amount: Decimal) -> str:
    """Refund part of an order."""
    print(f"Refunding {amount}")
    return f"Refunded {amount} on order {order_id}."
