"""The first run pauses and saves its state. The next run waits for the decision and resumes."""

from countersign_client.adapters.langgraph import create_tool, wait_for_decisions
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from shop import countersign, refund_order

tools = [create_tool(refund_order)]
model = ChatOpenAI(model="gpt-5.5", use_responses_api=True).bind_tools(tools)

builder = StateGraph(MessagesState)
builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
builder.add_node("tools", ToolNode(tools))
builder.add_edge(START, "model")
builder.add_conditional_edges("model", tools_condition)
builder.add_edge("tools", "model")

with SqliteSaver.from_conn_string("state.sqlite3") as checkpointer:
    graph, config = builder.compile(checkpointer), {"configurable": {"thread_id": "1"}}
    if interrupts := graph.get_state(config).interrupts:
        result = graph.invoke(wait_for_decisions(countersign, interrupts), config)
    else:
        result = graph.invoke({"messages": [("user", "Refund orders 7 and 8.")]}, config)
    print("Paused." if "__interrupt__" in result else result["messages"][-1].text)
