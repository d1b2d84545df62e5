//! The rules of the layout in docs/architecture.md: which crate may use which, and no import cycles.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use syn::{UseTree, visit::Visit};

/// A module's path within its crate. The crate's root is empty.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

const CRATE_ROOTS: [&str; 13] = [
    "dns-agent/cluster/src",
    "dns-agent/core/src",
    "dns-agent/kernel/src",
    "dns-agent/kubectl/src",
    "dns-agent/src",
    "dns-common/src",
    "dns-ebpf/src",
    "tests/src",
    "tests/src/bin/bench",
    "tests/src/bin/compare",
    "tests/src/bin/kubelet_suite",
    "tests/src/bin/soak",
    "xtask/src",
];

fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap()
}

/// Every crate that a package needs, directly or not.
fn dependencies(package: &str) -> BTreeSet<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["tree", "--locked", "--edges=normal", "--prefix=none", "--package", package]);
    let output = cargo.current_dir(workspace()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    tree.lines().filter_map(|line| Some(line.split_once(' ')?.0.to_owned())).collect()
}

#[test]
fn each_crate_uses_only_what_the_layout_allows() {
    for (package, needed, forbidden) in [
        ("reflex-core", "dns-common", &["aya", "clap", "k8s-openapi", "kube", "nix", "tokio"][..]),
        ("reflex-cluster", "kube", &["aya", "clap", "reflex-kernel"]),
        ("reflex-kernel", "aya", &["clap", "kube", "reflex-cluster"]),
        ("kubectl-reflex", "clap", &["aya", "dns-common", "kube", "nix", "reflex-kernel"]),
    ] {
        let used = dependencies(package);
        assert!(used.contains(needed), "{used:?}");
        for name in forbidden {
            assert!(!used.contains(*name), "{package} must not depend on {name}");
        }
    }
}

/// Collects the paths that a file mentions, in `use` items and elsewhere.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn add_tree(&mut self, mut prefix: Vec<String>, tree: &UseTree) {
        match tree {
            UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                self.add_tree(prefix, &path.tree);
            }
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                prefix.push(ident.to_string());
                self.0.push(prefix);
            }
            UseTree::Glob(_) => self.0.push(prefix),
            UseTree::Group(group) => {
                group.items.iter().for_each(|item| self.add_tree(prefix.clone(), item))
            }
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }

    /// Only tests and constants are in inline modules.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}
}

/// For each module, the other modules that it takes anything from.
fn imports(sources: &BTreeMap<Module, String>) -> Imports {
    let resolve = |from: &Module, path: Vec<String>| {
        let mut target = from.clone();
        for (position, segment) in path.into_iter().enumerate() {
            match segment.as_str() {
                "crate" => target.clear(),
                "super" => _ = target.pop(),
                "self" => {}
                _ => {
                    target.push(segment);
                    if !sources.contains_key(&target) {
                        target.pop();
                        return (position > 0).then_some(target);
                    }
                }
            }
        }
        Some(target)
    };
    let of_module = |(module, source): (&Module, &String)| {
        let mut paths = Paths::default();
        paths.visit_file(&syn::parse_file(source).unwrap());
        let targets = paths.0.into_iter().filter_map(|path| resolve(module, path));
        (module.clone(), targets.filter(|target| target != module).collect())
    };
    sources.iter().map(of_module).collect()
}

/// Programs are left out if the folder also has a library, since each is a crate of its own.
fn read_crate(folder: &str) -> BTreeMap<Module, String> {
    let root = workspace().join(folder);
    let mut sources = BTreeMap::new();
    for file in
        glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(root.to_str().unwrap()))).unwrap()
    {
        let file = file.unwrap();
        let relative = file.strip_prefix(&root).unwrap().with_extension("");
        if relative.starts_with("bin")
            || relative == Path::new("main") && root.join("lib.rs").exists()
        {
            continue;
        }
        let parts = relative.iter().map(|part| part.to_str().unwrap().to_owned());
        let module =
            parts.filter(|part| !["lib", "main", "mod"].contains(&part.as_str())).collect();
        sources.insert(module, fs::read_to_string(file).unwrap());
    }
    assert!(sources.len() > 1, "{folder} has no modules");
    sources
}

/// Removes modules that import nothing, until only those on the way to a cycle are left.
fn cyclic(mut imports: Imports) -> Vec<String> {
    loop {
        let left = BTreeSet::from_iter(imports.keys().cloned());
        imports.retain(|_, targets| !targets.is_disjoint(&left));
        if imports.len() == left.len() {
            return imports.keys().map(|module| module.join("::")).collect();
        }
    }
}

/// The same imports, with each folder at the top of the crate counted as one module.
fn by_folder(imports: &Imports) -> Imports {
    let folder = |module: &Module| Module::from_iter(module.first().cloned());
    let mut folders = Imports::new();
    for (module, targets) in imports {
        let others = targets.iter().map(folder).filter(|target| *target != folder(module));
        folders.entry(folder(module)).or_default().extend(others);
    }
    folders
}

#[test]
fn no_modules_import_each_other() {
    for folder in CRATE_ROOTS {
        let imports = imports(&read_crate(folder));
        assert_eq!(cyclic(by_folder(&imports)), [""; 0], "an import cycle in {folder}");
        assert_eq!(cyclic(imports), [""; 0], "an import cycle in {folder}");
    }
}

#[test]
fn a_child_that_takes_a_name_from_its_parent_is_a_cycle() {
    let with_child = |source: &str| {
        let files =
            [("a", "mod b; mod c; pub use self::{b::B, c::C};"), ("a b", source), ("a c", "")];
        let module = |path: &str| path.split(' ').map(str::to_owned).collect();
        cyclic(imports(&files.map(|(path, source)| (module(path), source.to_owned())).into()))
    };
    assert_eq!(with_child("use super::c::C;"), [""; 0]);
    assert_eq!(with_child("use super::C;"), ["a", "a::b"]);
    assert_eq!(with_child("fn f() { crate::a::C::new(); }"), ["a", "a::b"]);
}

#[test]
fn only_main_imports_the_command_line() {
    let is_cli = |module: &Module| module.first().is_some_and(|folder| folder == "cli");
    for (module, targets) in imports(&read_crate("dns-agent/src")) {
        assert!(is_cli(&module) || !targets.iter().any(is_cli), "{module:?}");
    }
}
