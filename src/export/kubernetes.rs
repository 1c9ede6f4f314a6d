//! A pipeline as a ConfigMap, a Service and a StatefulSet. Secrets are only named: the user keeps them in one Secret.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use pipeline_api::{Node, Place, Problem, Value};
use serde_json::json;
use sha2::{Digest, Sha256};

use pipeline_plan::config::{Pipeline, references};

const FOLDER: &str = "/etc/pipeline";
const PORT: u16 = 9100;
/// A StatefulSet adds a suffix to its name, within the 63 characters of a label.
const LONGEST_NAME: usize = 52;

pub struct Deployment<'a> {
    pub image: &'a str,
    pub shards: Option<u32>,
    pub savepoint: Option<&'a str>,
}

/// What the file takes from outside.
#[derive(Default)]
struct Needs {
    /// Each with whether it has a default.
    variables: BTreeMap<String, bool>,
    files: BTreeSet<String>,
    problems: Vec<Problem>,
}

impl Needs {
    fn visit(&mut self, (key, text, place): (&str, &str, Place)) {
        for reference in references(text) {
            let (name, has_default) = reference.split_once(":-").map_or((reference, false), |(name, _)| (name, true));
            match reference.strip_prefix("file:") {
                Some(path) => self.add_file(path, place),
                None => *self.variables.entry(name.to_owned()).or_insert(true) &= has_default,
            }
        }
        let is_path = matches!(key, "ssl.ca" | "ssl.cert" | "ssl.key") || key.ends_with(".location");
        if is_path && !text.contains("${") && !text.starts_with('/') {
            self.add_file(text, place);
        }
        if super::secrets::is_written_out(key, text) {
            let problem = Problem::error(format!("`{key}` would put a secret into a ConfigMap")).at(place);
            self.problems.push(problem.fix("write it as ${NAME}, with no default"));
        }
    }

    fn add_file(&mut self, path: &str, place: Place) {
        if Path::new(path).components().any(|part| part == Component::ParentDir) {
            let problem = Problem::error("a pod cannot be given a path with `..`").at(place);
            self.problems.push(problem.fix("name a file beside this one"));
        }
        self.files.insert(path.trim_start_matches("./").to_owned());
    }
}

/// Whether the manifests depend on this key's value. Others may be left to the Secret.
pub fn needs_value(key: &str, text: &str) -> bool {
    matches!(key, "name" | "memory" | "catalog.properties.warehouse")
        || (key == "state.dir" && !text.starts_with("s3://"))
}

/// What would be lost with a pod's disk.
fn local_storage(pipeline: &Pipeline, root: &Node) -> Vec<Problem> {
    let state = root.get("pipeline").and_then(|block| block.get("state.dir"));
    let is_on_s3 = matches!(state.map(|node| &node.value), Some(Value::Text { text, .. }) if text.starts_with("s3://"));
    let mut problems = Vec::new();
    if pipeline.source.is_bounded() || pipeline.is_batch {
        problems.push(
            Problem::error("this pipeline ends, and a StatefulSet would run it again and again").fix("use a Job"),
        );
    } else if pipeline.state.local().is_some() && !is_on_s3 {
        let problem =
            Problem::error("the state would be lost with its pod").fix("set `pipeline.state.dir: s3://BUCKET/PREFIX`");
        problems.push(Problem { place: state.map(|node| node.place), ..problem });
    }
    let local = pipeline.sinks.iter().filter(|sink| sink.config.writes_local_files());
    problems.extend(local.map(|sink| {
        Problem::error(format!("the files of the {} sink would be lost with its pod", sink.key))
            .at(sink.place)
            .fix("use a catalog on a server, and a warehouse on S3")
    }));
    problems
}

fn key_of(path: &str) -> String {
    path.trim_start_matches('/')
        .replace(|character: char| !character.is_ascii_alphanumeric() && !".-".contains(character), "_")
}

/// `text` and `root` are the file with nothing expanded. The manifests are of use only if there is no problem.
pub fn write(pipeline: &Pipeline, (text, root): (&str, &Node), deployment: &Deployment) -> (String, Vec<Problem>) {
    let mut needs = Needs { problems: local_storage(pipeline, root), ..Needs::default() };
    root.texts("").into_iter().for_each(|text| needs.visit(text));
    let name = format!("{:.LONGEST_NAME$}", pipeline.name.to_lowercase().replace(['.', '_'], "-"));
    let name = format!("{}{}", if name.starts_with(char::is_numeric) { "p" } else { "" }, name.trim_end_matches('-'));
    let file = format!("{}.yaml", pipeline.name);
    let labels = json!({ "app.kubernetes.io/name": "pipeline", "app.kubernetes.io/instance": name });
    let metadata = json!({ "name": name, "labels": labels });
    let config = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { &file: text } });
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": metadata,
        "spec": { "clusterIP": "None", "publishNotReadyAddresses": true, "selector": labels, "ports": [{ "name": "http", "port": PORT }] },
    });
    let set = json!({
        "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata,
        "spec": {
            "serviceName": name,
            "replicas": deployment.shards.unwrap_or(1),
            "podManagementPolicy": "Parallel",
            "selector": { "matchLabels": labels },
            "template": {
                // An edit of the file then restarts the pods.
                "metadata": { "labels": labels, "annotations": { "checksum/file": hex::encode(Sha256::digest(text)) } },
                "spec": pod(pipeline, (&name, &file), &needs, deployment),
            },
        },
    });
    let keys = needs
        .variables
        .iter()
        .map(|(variable, has_default)| format!("{variable}{}", if *has_default { " (optional)" } else { "" }));
    let keys: Vec<String> = keys.chain(needs.files.iter().map(|path| key_of(path))).collect();
    let preface = if keys.is_empty() {
        String::new()
    } else {
        format!("# Secret {name} gives these keys: {}\n", keys.join(", "))
    };
    let documents = [config, service, set]
        .map(|document| serde_saphyr::to_string(&document).unwrap_or_else(|_| format!("{document}\n")));
    (format!("{preface}{}", documents.join("---\n").trim_end()), needs.problems)
}

fn pod(pipeline: &Pipeline, (name, file): (&str, &str), needs: &Needs, deployment: &Deployment) -> serde_json::Value {
    let mut arguments = vec![
        "run".to_owned(),
        format!("{FOLDER}/{file}"),
        format!("--listen=0.0.0.0:{PORT}"),
        "--log-format=json".to_owned(),
    ];
    arguments.extend(deployment.shards.map(|count| format!("--shard=$(PIPELINE_POD_INDEX)/{count}")));
    arguments.extend(deployment.savepoint.map(|path| format!("--from-savepoint={}", path.replace('$', "$$"))));
    let variable = |(key, is_optional)| json!({ "name": key, "valueFrom": { "secretKeyRef": { "name": name, "key": key, "optional": is_optional } } });
    let index = json!({ "name": "PIPELINE_POD_INDEX", "valueFrom": { "fieldRef": { "fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']" } } });
    let variables: Vec<_> = needs.variables.iter().map(variable).chain(deployment.shards.map(|_| index)).collect();

    let (absolute, beside): (Vec<_>, Vec<_>) = needs.files.iter().partition(|path| path.starts_with('/'));
    let items: Vec<_> = beside.iter().map(|path| json!({ "key": key_of(path), "path": path })).collect();
    let sources = [json!({ "configMap": { "name": name } })]
        .into_iter()
        .chain((!items.is_empty()).then(|| json!({ "secret": { "name": name, "items": items } })));
    let mut volumes = vec![
        json!({ "name": "file", "projected": { "sources": sources.collect::<Vec<_>>() } }),
        json!({ "name": "scratch", "emptyDir": {} }),
    ];
    let mut mounts = vec![
        json!({ "name": "file", "mountPath": FOLDER, "readOnly": true }),
        json!({ "name": "scratch", "mountPath": "/tmp" }),
    ];
    volumes.extend((!absolute.is_empty()).then(|| json!({ "name": "secrets", "secret": { "secretName": name } })));
    mounts.extend(
        absolute
            .iter()
            .map(|path| json!({ "name": "secrets", "mountPath": path, "subPath": key_of(path), "readOnly": true })),
    );

    let probe = |period: u32, failures: u32| json!({ "httpGet": { "path": "/healthz", "port": "http" }, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures });
    let megabytes = pipeline.budget.megabytes();
    json!({
        "terminationGracePeriodSeconds": 90,
        "securityContext": { "runAsNonRoot": true, "runAsUser": 65532, "fsGroup": 65532, "seccompProfile": { "type": "RuntimeDefault" } },
        "containers": [{
            "name": "pipeline",
            "image": deployment.image,
            "args": arguments,
            "env": variables,
            "ports": [{ "name": "http", "containerPort": PORT }],
            "readinessProbe": probe(10, 3),
            // It retries by itself, so a restart is the last resort.
            "livenessProbe": probe(30, 10),
            "resources": { "requests": { "cpu": "500m", "memory": format!("{megabytes}Mi") }, "limits": { "memory": format!("{}Mi", megabytes / 2 * 3) } },
            "securityContext": { "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] } },
            "volumeMounts": mounts,
        }],
        "volumes": volumes,
    })
}
