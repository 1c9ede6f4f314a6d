//! Turns Protobuf messages into JSON, with each field under the name that its .proto file has for it.

use std::io::Write;
use std::path::Path;

use pipeline_api::{ColumnType, Options, Problem, did_you_mean};
use prost_reflect::prost::encoding::decode_varint;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, SerializeOptions};
use protox::Compiler;
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use super::shape::{Allowance, RowShape, Shape};
use super::value::Cause;
use super::writer_schema::{SchemaText, WriterSchema};

const FILE: &str = "protobuf.file";
const MESSAGE: &str = "protobuf.message";
/// An empty message takes two bytes, and its JSON has every field with its default.
const MAX_JSON_BYTES: usize = 64 << 20;
const MISFIT: Cause = "the record does not fit its Protobuf message, or has over 100 levels";

#[derive(Debug)]
pub struct ProtobufSchema {
    message: MessageDescriptor,
    shape: RowShape,
}

impl ProtobufSchema {
    /// Returns `None` unless the table names a file, and that has its message.
    pub(crate) fn read(options: &mut Options) -> Option<Self> {
        let name = options.text(MESSAGE);
        if name.is_some() {
            options.require(FILE, "orders.proto");
        }
        let messages = match compile_file(&options.path(FILE)?) {
            Ok(messages) => messages,
            Err(cause) => {
                let fix = "correct it. A path starts at this file's folder, and an import at the .proto file's";
                options.report(FILE, Problem::error(format!("`{FILE}` cannot be used: {cause}")).fix(fix));
                return None;
            }
        };
        let is_named = |message: &&MessageDescriptor| {
            name.as_deref().is_none_or(|name| name == message.name() || name == message.full_name())
        };
        let message = messages.iter().find(is_named);
        if message.is_none() {
            let fix = did_you_mean(&name.unwrap_or_default(), messages.iter().map(MessageDescriptor::name));
            options.report(FILE, Problem::error(format!("`{FILE}` has no such message")).fix(fix));
        }
        message.cloned().map(Self::of)
    }

    /// `texts` are a registry's: those that are imported, and then the file itself. `indexes` lead to one of its messages.
    pub fn parse(texts: Vec<SchemaText>, indexes: &[usize]) -> Result<Self, String> {
        let name = texts.last().map(|text| text.name.clone()).unwrap_or_default();
        let mut resolver = ChainFileResolver::new();
        resolver.add(GoogleFileResolver::new());
        resolver.add(Texts(texts));
        let mut compiler = Compiler::with_file_resolver(resolver);
        compiler.open_file(&name).map_err(|cause| cause.to_string())?;

        let file = compiler.descriptor_pool().get_file_by_name(&name);
        let message = indexes.split_first().and_then(|(first, rest)| {
            rest.iter().try_fold(file?.messages().nth(*first)?, |outer, index| outer.child_messages().nth(*index))
        });
        message.map(Self::of).ok_or_else(|| "it has no such message".to_owned())
    }

    /// Takes what Confluent's framing has after the id: the place of the message in its file.
    pub fn take_indexes(body: &mut &[u8]) -> Option<Vec<usize>> {
        let mut next = || usize::try_from(decode_varint(body).ok()? >> 1).ok();
        match next()? {
            0 => Some(vec![0]),
            count @ ..=100 => (0..count).map(|_| next()).collect(),
            _ => None,
        }
    }

    fn of(message: MessageDescriptor) -> Self {
        let shape = RowShape { fields: fields(&message, &mut Vec::new(), 0, &mut Allowance::new()) };
        Self { message, shape }
    }

    pub(super) fn shape(&self) -> &RowShape {
        &self.shape
    }

    /// No message starts with a zero byte, so one that does is in Confluent's framing.
    pub(super) fn to_json(&self, mut record: &[u8]) -> Result<Vec<u8>, Cause> {
        if let Some((_, body)) = WriterSchema::split_frame(record) {
            record = body;
            Self::take_indexes(&mut record).ok_or(MISFIT)?;
        }
        let message = DynamicMessage::decode(self.message.clone(), record).map_err(|_| MISFIT)?;
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .skip_default_fields(false)
            .stringify_64_bit_integers(false);
        let mut serializer = serde_json::Serializer::new(LimitedBuffer(Vec::new()));
        message.serialize_with_options(&mut serializer, &options).map_err(|error| match error.is_io() {
            true => "the record expands to over 64 MiB",
            false => "the record has a time that is out of range, or an `Any` of a type that its schema lacks",
        })?;
        Ok(serializer.into_inner().0)
    }
}

/// The messages at the top of a file.
fn compile_file(path: &Path) -> Result<Vec<MessageDescriptor>, String> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut compiler = Compiler::new([folder]).map_err(|cause| cause.to_string())?;
    // The error's `Debug` is the one that has the line.
    compiler.open_file(&*name).map_err(|cause| format!("{cause:?}"))?;
    Ok(compiler.descriptor_pool().get_file_by_name(&name).iter().flat_map(|file| file.messages()).collect())
}

struct Texts(Vec<SchemaText>);

impl FileResolver for Texts {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let found = self.0.iter().find(|text| text.name == name).ok_or_else(|| protox::Error::file_not_found(name))?;
        File::from_source(name, &found.text)
    }
}

struct LimitedBuffer(Vec<u8>);

impl Write for LimitedBuffer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() > MAX_JSON_BYTES { Err(std::io::ErrorKind::OutOfMemory.into()) } else { self.0.write(bytes) }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// `outer` has the messages that this one stands in. One that stands in itself is JSON there.
fn fields(
    message: &MessageDescriptor,
    outer: &mut Vec<MessageDescriptor>,
    depth: usize,
    allowance: &mut Allowance,
) -> Vec<(String, Shape)> {
    outer.push(message.clone());
    let fields = message.fields().map(|field| (field.name().to_owned(), field_shape(&field, outer, depth, allowance)));
    let fields = fields.collect();
    outer.pop();
    fields
}

fn field_shape(
    field: &FieldDescriptor,
    outer: &mut Vec<MessageDescriptor>,
    depth: usize,
    allowance: &mut Allowance,
) -> Shape {
    match field.kind() {
        _ if (field.is_map() || field.is_list()) && !allowance.admits(depth) => Shape::plain(ColumnType::Json),
        Kind::Message(entry) if field.is_map() => {
            let key = shape(entry.map_entry_key_field().kind(), outer, depth, allowance).ty;
            Shape::map(key, shape(entry.map_entry_value_field().kind(), outer, depth + 1, allowance))
        }
        kind if field.is_list() => Shape::array(shape(kind, outer, depth + 1, allowance)),
        kind => shape(kind, outer, depth, allowance),
    }
}

fn shape(kind: Kind, outer: &mut Vec<MessageDescriptor>, depth: usize, allowance: &mut Allowance) -> Shape {
    Shape::plain(match kind {
        Kind::Bool => ColumnType::Boolean,
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => ColumnType::Int32,
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 | Kind::Uint32 | Kind::Fixed32 => ColumnType::Int64,
        Kind::Uint64 | Kind::Fixed64 => ColumnType::Decimal { precision: 20, scale: 0 },
        Kind::Float => ColumnType::Float32,
        Kind::Double => ColumnType::Float64,
        Kind::String | Kind::Enum(_) => ColumnType::Text,
        Kind::Bytes => ColumnType::Bytes,
        Kind::Message(message) => match message.full_name().strip_prefix("google.protobuf.") {
            Some("Timestamp") => ColumnType::TimestampTz,
            Some("Duration" | "FieldMask") => ColumnType::Text,
            // A wrapper, such as `Int32Value`, is written as its one field.
            Some(_)
                if let [wrapped] = &Vec::from_iter(message.fields())[..]
                    && wrapped.name() == "value" =>
            {
                return shape(wrapped.kind(), outer, depth, allowance);
            }
            None if !outer.contains(&message) && allowance.admits(depth) => {
                return Shape::row(fields(&message, outer, depth + 1, allowance));
            }
            _ => ColumnType::Json,
        },
    })
}
