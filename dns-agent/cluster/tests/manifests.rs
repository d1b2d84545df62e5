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
    let texts = [
        JSON.to_owned(),
        KUBECTL.to_owned(),
        format!("[{JSON}]"),
        format!("{{\"kind\": \"Event\", \"apiVersion\": \"v1\"}}\n{JSON}"),
        format!("---\n# Source: a chart\n---\n{others}---\n{YAML}...\n"),
        format!("\u{feff}{}", YAML.replace('\n', "  \r\n")),
        YAML.replace('\n', "\r"),
        YAML.trim_end().to_owned(),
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
        (JSON.replace("}]}}", "}]"), "cluster.yaml:2:"),
    ] {
        let error = load(&text).unwrap_err();
        assert!(error.contains(expected), "{error}");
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
