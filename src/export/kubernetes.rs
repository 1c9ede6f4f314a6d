//! A pipeline as a ConfigMap, a Service and a StatefulSet. Secrets are only named: the user keeps them in one Secret.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use pipeline_api::{Node, Place, Problem, Value};
use pipeline_plan::config::{Pipeline, references};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::output::Export;
use super::secrets;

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
    /// The environment variables. One is optional if every reference to it has a default.
    variables: BTreeMap<String, bool>,
    files: BTreeSet<String>,
    problems: Vec<Problem>,
}

impl Needs {
    fn visit(&mut self, key: &str, text: &str, place: Place) {
        for reference in references(text) {
            if let Some(path) = reference.strip_prefix("file:") {
                self.add_file(path, place);
            } else if let Some((name, _default)) = reference.split_once(":-") {
                self.variables.entry(name.to_owned()).or_insert(true);
            } else {
                self.variables.insert(reference.to_owned(), false);
            }
        }
        let is_path =
            matches!(key, "ssl.ca" | "ssl.cert" | "ssl.key" | "wasm" | "protobuf.file") || key.ends_with(".location");
        if is_path && !text.contains("${") && !text.starts_with('/') {
            self.add_file(text, place);
        }
        if secrets::is_written_out(key, text) {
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

    /// A comment that lists the keys which the user must put into the Secret.
    fn describe(&self, secret: &str) -> String {
        let mut keys = Vec::new();
        for (variable, is_optional) in &self.variables {
            keys.push(if *is_optional { format!("{variable} (optional)") } else { variable.clone() });
        }
        keys.extend(self.files.iter().map(|path| secret_key(path)));
        if keys.is_empty() {
            String::new()
        } else {
            format!("# Secret {secret} gives these keys: {}\n", keys.join(", "))
        }
    }
}

/// Whether the manifests depend on this key's value. Others may be left to the Secret.
pub fn needs_value(key: &str, text: &str) -> bool {
    matches!(key, "name" | "memory" | "catalog.properties.warehouse")
        || (key == "state.dir" && pipeline_s3::split(text).is_none())
}

/// What would be lost with a pod's disk.
fn local_storage(pipeline: &Pipeline, root: &Node) -> Vec<Problem> {
    let state = root.get("pipeline").and_then(|block| block.get("state.dir"));
    let is_in_bucket =
        matches!(state.map(|node| &node.value), Some(Value::Text { text, .. }) if pipeline_s3::split(text).is_some());
    let mut problems = Vec::new();
    if pipeline.source.properties().is_bounded || pipeline.is_batch {
        problems.push(
            Problem::error("this pipeline ends, and a StatefulSet would run it again and again").fix("use a Job"),
        );
    } else if pipeline.state.local().is_some() && !is_in_bucket {
        let problem =
            Problem::error("the state would be lost with its pod").fix("set `pipeline.state.dir: s3://BUCKET/PREFIX`");
        problems.push(Problem { place: state.map(|node| node.place), ..problem });
    }
    for sink in pipeline.sinks.iter().filter(|sink| sink.config.properties().writes_local_files) {
        let problem = Problem::error(format!("the files of the {} sink would be lost with its pod", sink.key));
        problems.push(problem.at(sink.place).fix("use a catalog on a server, and a warehouse on S3"));
    }
    problems
}

/// The key under which the Secret holds a file.
fn secret_key(path: &str) -> String {
    path.trim_start_matches('/')
        .replace(|character: char| !character.is_ascii_alphanumeric() && !".-".contains(character), "_")
}

/// The name of all the objects, which must be a DNS label that starts with a letter.
fn object_name(pipeline: &Pipeline) -> String {
    let name = format!("{:.LONGEST_NAME$}", pipeline.name.to_lowercase().replace(['.', '_'], "-"));
    let prefix = if name.starts_with(char::is_numeric) { "p" } else { "" };
    format!("{prefix}{}", name.trim_end_matches('-'))
}

fn file_name(pipeline: &Pipeline) -> String {
    format!("{}.yaml", pipeline.name)
}

/// `root` is the file with nothing expanded.
pub fn write(pipeline: &Pipeline, root: &Node, deployment: &Deployment) -> Export {
    let mut needs = Needs { problems: local_storage(pipeline, root), ..Needs::default() };
    for (key, text, place) in root.texts("") {
        needs.visit(key, text, place);
    }

    // The file is written anew, since its comments may hold secrets.
    let text = &to_yaml(root);
    let name = object_name(pipeline);
    let file = file_name(pipeline);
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
                "spec": pod(pipeline, &name, &needs, deployment),
            },
        },
    });

    let documents = [config, service, set].map(|document| to_yaml(&document));
    let text = format!("{}{}", needs.describe(&name), documents.join("---\n").trim_end());
    Export { text, problems: needs.problems }
}

fn to_yaml(value: &impl serde::Serialize) -> String {
    serde_saphyr::to_string(value).unwrap_or_else(|_| format!("{}\n", json!(value)))
}

fn arguments(pipeline: &Pipeline, deployment: &Deployment) -> Vec<String> {
    let mut arguments = vec![
        "run".to_owned(),
        format!("{FOLDER}/{}", file_name(pipeline)),
        format!("--listen=0.0.0.0:{PORT}"),
        "--log-format=json".to_owned(),
    ];
    if let Some(count) = deployment.shards {
        arguments.push(format!("--shard=$(PIPELINE_POD_INDEX)/{count}"));
    }
    if let Some(path) = deployment.savepoint {
        // Kubernetes expands `$(NAME)` in arguments.
        arguments.push(format!("--from-savepoint={}", path.replace('$', "$$")));
    }
    arguments
}

fn environment(name: &str, needs: &Needs, deployment: &Deployment) -> Vec<serde_json::Value> {
    let mut variables = Vec::new();
    for (key, is_optional) in &needs.variables {
        let reference = json!({ "name": name, "key": key, "optional": is_optional });
        variables.push(json!({ "name": key, "valueFrom": { "secretKeyRef": reference } }));
    }
    if deployment.shards.is_some() {
        let reference = json!({ "fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']" });
        variables.push(json!({ "name": "PIPELINE_POD_INDEX", "valueFrom": { "fieldRef": reference } }));
    }
    variables
}

/// A pod's volumes, and where its container has them.
struct Storage {
    volumes: Vec<serde_json::Value>,
    mounts: Vec<serde_json::Value>,
}

/// The files with relative paths go beside the pipeline file, and each of the others to its own path.
fn storage(name: &str, needs: &Needs) -> Storage {
    let (absolute, relative): (Vec<_>, Vec<_>) = needs.files.iter().partition(|path| path.starts_with('/'));
    let mut sources = vec![json!({ "configMap": { "name": name } })];
    if !relative.is_empty() {
        let items: Vec<_> = relative.iter().map(|path| json!({ "key": secret_key(path), "path": path })).collect();
        sources.push(json!({ "secret": { "name": name, "items": items } }));
    }

    let mut volumes = vec![
        json!({ "name": "file", "projected": { "sources": sources } }),
        json!({ "name": "scratch", "emptyDir": {} }),
    ];
    let mut mounts = vec![
        json!({ "name": "file", "mountPath": FOLDER, "readOnly": true }),
        json!({ "name": "scratch", "mountPath": "/tmp" }),
    ];
    if !absolute.is_empty() {
        volumes.push(json!({ "name": "secrets", "secret": { "secretName": name } }));
    }
    for path in absolute {
        mounts.push(json!({ "name": "secrets", "mountPath": path, "subPath": secret_key(path), "readOnly": true }));
    }
    Storage { volumes, mounts }
}

fn probe(period_seconds: u32, failures: u32) -> serde_json::Value {
    json!({
        "httpGet": { "path": "/healthz", "port": "http" },
        "periodSeconds": period_seconds,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    })
}

fn pod(pipeline: &Pipeline, name: &str, needs: &Needs, deployment: &Deployment) -> serde_json::Value {
    let Storage { volumes, mounts } = storage(name, needs);
    let megabytes = pipeline.budget.megabytes();
    json!({
        "terminationGracePeriodSeconds": 90,
        "securityContext": { "runAsNonRoot": true, "runAsUser": 65532, "fsGroup": 65532, "seccompProfile": { "type": "RuntimeDefault" } },
        "containers": [{
            "name": "pipeline",
            "image": deployment.image,
            "args": arguments(pipeline, deployment),
            "env": environment(name, needs, deployment),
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
