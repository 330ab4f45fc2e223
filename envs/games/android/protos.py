"""The protobuf messages of AndroidControl's records, without TensorFlow or android-env.

Only the fields that Tiltyard reads or writes are declared. The parser skips the others.
"""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory

Field = descriptor_pb2.FieldDescriptorProto
SCALAR_TYPES = {
    "bool": Field.TYPE_BOOL,
    "bytes": Field.TYPE_BYTES,
    "int32": Field.TYPE_INT32,
    "int64": Field.TYPE_INT64,
    "string": Field.TYPE_STRING,
}


def _declare_field(name: str, field_number: int, type_name: str, is_repeated: bool = False) -> Any:
    label = Field.LABEL_REPEATED if is_repeated else Field.LABEL_OPTIONAL
    if type_name in SCALAR_TYPES:
        return Field(name=name, number=field_number, label=label, type=SCALAR_TYPES[type_name])
    return Field(name=name, number=field_number, label=label, type_name=type_name)


def _build_message_class(root_name: str, fields_by_message: dict[str, list[Any]]) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name=f"{root_name}.proto", syntax="proto3")
    for name, fields in fields_by_message.items():
        file.message_type.add(name=name, field=fields)
    return message_factory.GetMessages([file])[root_name]


# `tf.train.Example`. On the wire, its map of features is a list of entries.
Example = _build_message_class(
    "Example",
    {
        "Example": [_declare_field("features", 1, "Features")],
        "Features": [_declare_field("feature", 1, "Entry", is_repeated=True)],
        "Entry": [_declare_field("key", 1, "string"), _declare_field("value", 2, "Feature")],
        "Feature": [
            _declare_field("bytes_list", 1, "BytesList"),
            _declare_field("int64_list", 3, "Int64List"),
        ],
        "BytesList": [_declare_field("value", 1, "bytes", is_repeated=True)],
        "Int64List": [_declare_field("value", 1, "int64", is_repeated=True)],
    },
)

# android-env's `AndroidAccessibilityForest`. On the wire, the enum `window_type` is an int32.
AccessibilityForest = _build_message_class(
    "Forest",
    {
        "Forest": [_declare_field("windows", 1, "Window", is_repeated=True)],
        "Window": [
            _declare_field("layer", 4, "int32"),
            _declare_field("window_type", 6, "int32"),
            _declare_field("is_active", 8, "bool"),
            _declare_field("tree", 11, "Tree"),
        ],
        "Tree": [_declare_field("nodes", 1, "Node", is_repeated=True)],
        "Node": [
            _declare_field("unique_id", 1, "int32"),
            _declare_field("bounds_in_screen", 2, "Rectangle"),
            _declare_field("class_name", 3, "string"),
            _declare_field("content_description", 4, "string"),
            _declare_field("hint_text", 5, "string"),
            _declare_field("text", 7, "string"),
            _declare_field("view_id_resource_name", 10, "string"),
            _declare_field("is_checkable", 12, "bool"),
            _declare_field("is_checked", 13, "bool"),
            _declare_field("is_clickable", 14, "bool"),
            _declare_field("is_editable", 15, "bool"),
            _declare_field("is_enabled", 16, "bool"),
            _declare_field("is_focused", 18, "bool"),
            _declare_field("is_long_clickable", 19, "bool"),
            _declare_field("is_visible_to_user", 23, "bool"),
            _declare_field("child_ids", 25, "int32", is_repeated=True),
        ],
        "Rectangle": [
            _declare_field("left", 1, "int32"),
            _declare_field("top", 2, "int32"),
            _declare_field("right", 3, "int32"),
            _declare_field("bottom", 4, "int32"),
        ],
    },
)
