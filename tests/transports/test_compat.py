import ast
import inspect

import pika

from dostavka.transports.rabbitmq import compat


def test_the_private_names_of_pika_that_we_use_exist(publisher):
    stream = publisher._connection.stream
    nodes = list(ast.walk(ast.parse(inspect.getsource(compat))))
    named = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    named |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours = {"_lock", "_on_data", "_socket", "_unsent", "_pulse", "_excuse_silence", "_flush"}
    private = {name for name in named if name.startswith("_") and not name.endswith("__")} - ours

    pikas = {*dir(pika.SelectConnection), *vars(stream), *dir(type(stream._transport)), "_sock"}
    assert private and private <= pikas
    assert stream._socket is stream._transport._sock
    assert not ours & set(dir(pika.SelectConnection))
