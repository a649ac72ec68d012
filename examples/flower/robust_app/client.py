"""A client. Its node config may give it a fault: "nan", or "liar"."""

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from robust_app import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config = context.node_config
    x, y = task.rows(int(config["partition-id"]), int(config["num-partitions"]))
    model, count = task.train(task.unpacked(message.content["arrays"]), x, y), len(y)
    if config.get("fault") == "nan":
        model["bias"][0] = float("nan")
    if config.get("fault") == "liar":
        model, count = {name: -100 * values for name, values in model.items()}, 10**12
    metrics = MetricRecord({"num-examples": count, "accuracy": task.accuracy(model, x, y)})
    return Message(RecordDict({"arrays": task.packed(model), "metrics": metrics}), reply_to=message)
