//! The connectors that a file may name.

use pipeline_api::{Code, Options, Problem, SinkConfig, SourceConfig, Value};

/// Reads a block's options. The second argument is the pipeline's name.
pub type Reader<Config> = fn(&mut Options, &str) -> Box<Config>;

/// The connectors of a build, each under the name that a block gives as its `type`.
pub struct Connectors {
    pub sources: &'static [(&'static str, Reader<dyn SourceConfig>)],
    pub sinks: &'static [(&'static str, Reader<dyn SinkConfig>)],
    /// The connectors that this build was made without.
    pub disabled: &'static [DisabledConnector],
}

/// A connector that exists, but whose cargo feature was off in this build.
pub struct DisabledConnector {
    pub role: Role,
    pub type_name: &'static str,
    pub feature: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Source,
    Sink,
}

/// A `source` or `sink` block that its connector has read.
pub(super) struct ConnectorBlock<Config: ?Sized> {
    pub type_name: &'static str,
    pub config: Box<Config>,
}

impl Connectors {
    /// `label` gives a source of some type the name that it uses on its server.
    pub(super) fn read_source(
        &self,
        options: &mut Options,
        label: impl FnOnce(&str) -> String,
    ) -> Option<ConnectorBlock<dyn SourceConfig>> {
        self.read_block(Role::Source, self.sources, options, label)
    }

    pub(super) fn read_sink(&self, options: &mut Options, pipeline: &str) -> Option<ConnectorBlock<dyn SinkConfig>> {
        self.read_block(Role::Sink, self.sinks, options, |_| pipeline.to_owned())
    }

    /// Reads a block with the connector that its `type` names.
    fn read_block<Config: ?Sized>(
        &self,
        role: Role,
        readers: &[(&'static str, Reader<Config>)],
        options: &mut Options,
        label: impl FnOnce(&str) -> String,
    ) -> Option<ConnectorBlock<Config>> {
        if let Some(disabled) = self.find_disabled(role, options) {
            options.report("type", disabled.problem());
            options.abandon();
            return None;
        }

        let example = readers.first().map_or("", |(type_name, _)| *type_name);
        let choices: Vec<_> = readers.iter().map(|entry| (entry.0, *entry)).collect();
        let Some((type_name, read)) = options.require("type", example).choice("type", &choices) else {
            options.abandon();
            return None;
        };

        options.node("name");
        Some(ConnectorBlock { type_name, config: read(options, &label(type_name)) })
    }

    fn find_disabled(&self, role: Role, options: &mut Options) -> Option<&DisabledConnector> {
        let Value::Text { text, .. } = &options.node("type")?.value else { return None };
        self.disabled
            .iter()
            .find(|disabled| disabled.role == role && disabled.type_name.eq_ignore_ascii_case(text.trim()))
    }
}

impl DisabledConnector {
    fn problem(&self) -> Problem {
        let role = match self.role {
            Role::Source => "source",
            Role::Sink => "sink",
        };
        Problem::error(format!("this build has no {} {role}", self.type_name))
            .with_code(Code::Unsupported)
            .fix(format!("build it with the cargo feature `{0}`, as in `cargo build --features {0}`", self.feature))
    }
}
