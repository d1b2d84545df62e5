//! Manifests as people save them.

use std::fs;

use reflex_cluster::manifests;
use reflex_core::model::Object;

const YAML: &str = "# café\napiVersion: v1\nkind: Service\nmetadata:\n  name: web\n  namespace: \
                    shop\nspec:\n  clusterIP: 10.96.0.20\n  ports:\n  - port: 80\n";
const JSON: &str = r#"{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web", "namespace": "shop"},
	"spec": {"clusterIP": "10.96.0.20", "ports": [{"port": 80}]}}"#;
const KUBECTL: &str = r#"apiVersion: v1
items:
- apiVersion: v1
  kind: Service
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"v1","kind":"Service"}
    creationTimestamp: "2026-01-01T00:00:00Z"
    labels: null
    name: web
    namespace: shop
    resourceVersion: "41"
  spec:
    clusterIP: 10.96.0.20
    clusterIPs:
    - 10.96.0.20
    ports:
    - port: 80
      protocol: TCP
      targetPort: http
    type: ClusterIP
  status:
    loadBalancer: {}
kind: List
metadata:
  resourceVersion: ""
"#;

fn load(bytes: impl AsRef<[u8]>) -> Result<Vec<Object>, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("cluster.yaml"), bytes).unwrap();
    manifests::load(folder.path()).map_err(|error| error.to_string())
}

#[test]
fn every_way_of_saving_a_service_gives_the_same_object() {
    let expected = load(YAML).unwrap();
    assert_eq!(expected[0].key().to_string(), "shop/web");
    let others = "apiVersion: apps/v1\nkind: Deployment\nspec: {replicas: many}\n---\napiVersion: \
                  serving.knative.dev/v1\nkind: Service\nmetadata: {name: knative}\n";
    let utf16 = |mark: &str, unit: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("{mark}{YAML}").encode_utf16().flat_map(unit))
    };
    let untyped = JSON.replace(r#""kind": "Service","#, "");
    let texts = [
        JSON.to_owned(),
        KUBECTL.to_owned(),
        format!("[{JSON}]"),
        format!(r#"{{"kind": "ServiceList", "items": [{untyped}]}}"#),
        format!(r#"{{"items": [null, {untyped}], "kind": "ServiceList"}}"#),
        format!(
            r#"{{"items": [{JSON}, 5], "kind": "Order"}} {{"kind": "List", "items": 5}} {JSON}"#
        ),
        // Some line ends lie across two reads.
        format!("{}{}", "#\r\n".repeat(9000), YAML.replace("web", "\"w\\\r\n    eb\"")),
        format!("{{\"kind\": \"Event\", \"apiVersion\": \"v1\"}}\n{JSON}"),
        format!("---\n# Source: a chart\n---\n{others}---\n{YAML}...\n"),
        format!("\u{feff}{}", YAML.replace('\n', "  \r\n")),
        YAML.replace('\n', "\r"),
        YAML.trim_end().to_owned(),
        YAML.replace("  name:", "  labels: {Name: a, Kind: b}\n  labels: {}\n  name:"),
        YAML.replace("  ports", "  clusterIp: unread\n  sessionaffinity: None\n  ports"),
        format!(
            "kind: Service\n{YAML}---\napiVersion: example.com/v1\nkind: service\nSpec: {{}}\n"
        ),
        YAML.replace("10.96.0.20", "010.096.000.0020"),
        YAML.replace("10.96.0.20", "00000::0ffff:10.96.00.20"),
    ];
    let latin1 = Vec::from_iter(YAML.chars().map(|character| character as u8));
    for bytes in texts.map(String::into_bytes).into_iter().chain([
        latin1,
        utf16("\u{feff}", u16::to_le_bytes),
        utf16("\u{feff}", u16::to_be_bytes),
        utf16("", u16::to_le_bytes),
    ]) {
        assert_eq!(load(&bytes).as_ref(), Ok(&expected), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_mistake_is_reported_with_its_file_and_line() {
    for (text, expected) in [
        (YAML.replace("0.20", "0.256"), "cluster.yaml:8: spec.clusterIP"),
        (
            format!("{YAML}---\n{}", YAML.replace("80", "eighty")),
            "cluster.yaml:21: spec.ports.0.port",
        ),
        (YAML.replace("name: web", "name: web.site"), "cluster.yaml:5:"),
        (YAML.replace("  ports", "\tports"), "found a tab"),
        (KUBECTL.replace("- 10.96.0.20", "- ten"), "cluster.yaml:17: items.0.spec.clusterIPs.0"),
        (
            format!("{}{}", "#\r\n".repeat(9000), YAML.replace("0.20", "0.256")),
            "cluster.yaml:9008:",
        ),
        (JSON.replace("}]}}", "}]"), "cluster.yaml:2:"),
    ] {
        let error = load(&text).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_misspelt_name_is_reported_with_the_right_one() {
    const SLICE: &str = "apiVersion: discovery.k8s.io/v1\nkind: EndpointSlice\nmetadata: {name: web}\n\
                         addressType: FQDN\nendpoints:\n- addresses: [a.example]\n  hostname: a\n  \
                         conditions: {ready: false}\n";
    let external = YAML.replace("clusterIP: 10.96.0.20", "type: ExternalName");
    for (text, right, wrong, line) in [
        (YAML, "Service", "service", 3),
        (YAML, "Service", "Services", 3),
        (YAML, "Service", "Service.", 3),
        (YAML, "clusterIP", "clusterIp", 8),
        (YAML, "clusterIP", "cluster_ip", 8),
        (YAML, "kind", "Kind", 3),
        (YAML, "apiVersion", "apiversion", 2),
        (YAML, "metadata", "metaData", 5),
        (YAML, "namespace", "nameSpace", 6),
        (YAML, "spec", "Spec", 8),
        (JSON, "clusterIP", "ClusterIP", 2),
        (KUBECTL, "List", "list", 25),
        (KUBECTL, "items", "Items", 3),
        (KUBECTL, "protocol", "Protocol", 20),
        (&external, "ExternalName", "externalName", 8),
        (SLICE, "discovery.k8s.io", "Discovery.k8s.io", 1),
        (SLICE, "EndpointSlice", "Endpointslice", 2),
        (SLICE, "FQDN", "fqdn", 4),
        (SLICE, "hostname", "hostName", 7),
        (SLICE, "ready", "Ready", 8),
    ] {
        assert_eq!(load(text).unwrap().len(), 1);
        let error = load(text.replace(right, wrong)).unwrap_err();
        let fix = format!("does not know `{wrong}`: write `{right}`");
        assert!(
            error.contains(&format!("cluster.yaml:{line}: ")) && error.contains(&fix),
            "{error}"
        );
    }
}

#[test]
fn objects_that_run_together_are_reported_with_the_missing_separator() {
    let deployment = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\n";
    let item = "  kind: Service\n  metadata: {name: next}\nkind: List";
    for (text, line, fix) in [
        (YAML.repeat(2), 13, "put a line `---` before it"),
        (format!("{YAML}---\n{YAML}{deployment}"), 23, "`---`"),
        (KUBECTL.repeat(2), 52, "`---`"),
        (KUBECTL.replace("kind: List", item), 25, "begin it with `- `"),
    ] {
        let error = load(&text).unwrap_err();
        assert!(
            error.contains(&format!("cluster.yaml:{line}: ")) && error.contains(fix),
            "{error}"
        );
    }
}

#[test]
fn a_blank_file_keeps_its_objects_until_it_is_emptied_on_purpose() {
    let folder = tempfile::tempdir().unwrap();
    let mut contents = manifests::Contents::default();
    let mut write = |file: &str, text: &str| {
        fs::write(folder.path().join(file), text).unwrap();
        contents = contents.reload(folder.path()).unwrap();
        Vec::from_iter(contents.objects().iter().map(|object| object.key().name.to_string()))
    };
    for on_purpose in ["[]", "# none\n"] {
        assert_eq!(write("a.yaml", YAML), ["web"]);
        assert_eq!(write("a.yaml", ""), ["web"]);
        assert_eq!(write("a.yaml", "\u{feff}\r\n"), ["web"]);
        assert_eq!(write("b.yaml", &YAML.replace("web", "db")), ["web", "db"]);
        assert_eq!(write("a.yaml", on_purpose), ["db"]);
        assert_eq!(write("a.yaml", ""), ["db"]);
        assert_eq!(write("b.yaml", on_purpose), [""; 0]);
    }
}

#[test]
fn a_folder_is_read_without_what_editors_leave_in_it() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("shop")).unwrap();
    fs::write(folder.path().join("shop/WEB.YML"), YAML).unwrap();
    for clutter in [".web.yaml.swp", "._web.yaml", "web.yaml~", "README.md"] {
        fs::write(folder.path().join(clutter), "{{{").unwrap();
    }
    assert_eq!(manifests::load(folder.path()).unwrap(), load(YAML).unwrap());
}

#[test]
fn an_edit_shares_the_objects_that_it_leaves_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, KUBECTL).unwrap();
    let first = manifests::Contents::default().reload(file.path()).unwrap();
    fs::write(&file, format!("{}---\n{KUBECTL}", YAML.replace("web", "new"))).unwrap();
    let objects = [first.objects(), first.reload(file.path()).unwrap().objects()].concat();
    let [Object::Service(old), _, Object::Service(kept)] = &objects[..] else {
        panic!("{objects:?}")
    };
    assert!(std::sync::Arc::ptr_eq(old, kept));
}
