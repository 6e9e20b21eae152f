//! The replicated tables, parents first, and the foreign keys between them.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use hubcap_capture::Replicated;
use hubcap_capture::log::Log;
use hubcap_engine::Catalogue;
use hubcap_model::{Referential, Table, find_name};
use itertools::Itertools;
use petgraph::graph::DiGraph;

pub struct Schema {
    pub catalogue: Catalogue,
    /// A *table* elsewhere in this crate is an index into this.
    pub tables: Vec<Replicated>,
    pub logs: Vec<Log>,
    /// Tables that refer to each other are one group. No table refers to a later group.
    pub groups: Vec<Range<usize>>,
    pub links: Vec<Link>,
    /// For a table of which this node has only some rows: how many foreign keys lie between it and a filter.
    depths: Vec<Option<usize>>,
    by_name: HashMap<String, usize>,
}

/// A foreign key whose columns are replicated.
pub struct Link {
    pub child: usize,
    /// Indexes into the child's columns, and their positions in its replicated row.
    pub columns: Vec<usize>,
    pub positions: Vec<usize>,
    /// An index into the catalogue's tables, and into that table's columns.
    pub parent_table: usize,
    pub parent_columns: Vec<usize>,
    /// The parent and the referred positions, if they are replicated.
    pub parent: Option<(usize, Vec<usize>)>,
    /// The referred columns are the parent's key, in its order.
    pub refers_to_key: bool,
    pub cascades_updates: bool,
    /// The child has a row only if the parent has the one that it refers to; see `subset`.
    pub governs: bool,
}

impl Schema {
    pub fn new(catalogue: Catalogue, tables: Vec<Replicated>) -> Self {
        let edges = tables.iter().enumerate().flat_map(|(child, table)| {
            let names = tables.iter().map(Replicated::name);
            table.table.foreign_keys.iter().filter_map(move |key| Some((child, find_name(names.clone(), &key.parent)?)))
        });
        // A table that the application's triggers write comes after theirs, so that they do not run into its new rows.
        let side_effects = (0..tables.len()).cartesian_product(0..tables.len()).filter(|(written, firing)| {
            tables[*firing].table.triggers.iter().any(|trigger| trigger.mentions(tables[*written].table.bare_name()))
        });
        let edges = edges.collect_vec();
        let rank = components(tables.len(), edges.iter().copied().chain(side_effects)).into_iter().enumerate();
        let rank: HashMap<_, _> =
            rank.flat_map(|(rank, tables)| tables.into_iter().map(move |table| (table, rank))).collect();
        let order = components(tables.len(), edges).into_iter().sorted_by_key(|group| rank[&group[0]]);
        let mut unsorted = tables.into_iter().map(Some).collect_vec();
        let (mut tables, mut groups) = (Vec::new(), Vec::new());
        for group in order {
            groups.push(tables.len()..tables.len() + group.len());
            tables.extend(group.into_iter().filter_map(|at| unsorted[at].take()));
        }
        let logs = tables.iter().map(|table| Log::of(table, catalogue.schema.as_deref())).collect();
        let by_name = tables.iter().map(|table| table.name().to_owned()).zip(0..).collect();
        let mut schema = Self { catalogue, tables, logs, groups, links: Vec::new(), depths: Vec::new(), by_name };
        schema.links = (0..schema.tables.len()).flat_map(|child| schema.read_links(child)).collect();
        schema.depths = schema.depths_below(|table| !table.plan.scope.filter.is_empty());
        for link in &mut schema.links {
            let (Some((parent, _)), Some(depth @ 1..)) = (&link.parent, schema.depths[link.child]) else { continue };
            // In a cycle of tables, only the keys that lead towards a filter count.
            let is_cycle = schema.groups.iter().any(|group| group.contains(parent) && group.contains(&link.child));
            link.governs = schema.depths[*parent].is_some_and(|above| above < depth || !is_cycle);
        }
        schema
    }

    /// How far each table lies below those that are `roots`, if it depends on one.
    pub fn depths_below(&self, roots: impl Fn(&Replicated) -> bool) -> Vec<Option<usize>> {
        let mut depths = self.tables.iter().map(|table| roots(table).then_some(0)).collect_vec();
        let mut queue: VecDeque<_> = depths.iter().positions(Option::is_some).collect();
        while let Some(parent) = queue.pop_front() {
            for Link { child, .. } in self.children_of(parent) {
                if depths[*child].is_none() && !self.tables[*child].only_sends() {
                    depths[*child] = depths[parent].map(|depth| depth + 1);
                    queue.push_back(*child);
                }
            }
        }
        depths
    }

    /// Whether a filter decides which of the table's rows this node has.
    pub fn is_subset(&self, table: usize) -> bool {
        self.depths[table].is_some()
    }

    pub fn subsets(&self) -> Vec<usize> {
        self.depths.iter().positions(Option::is_some).collect()
    }

    fn read_links(&self, child: usize) -> Vec<Link> {
        let table = &self.tables[child];
        let links = table.table.foreign_keys.iter().filter_map(|key| {
            let parent_table = find_name(self.catalogue.tables.iter().map(|table| table.name.as_str()), &key.parent)?;
            let definition = &self.catalogue.tables[parent_table];
            let referred = key.parent_columns.iter().map(|name| definition.column_named(name));
            let referred: Vec<_> =
                referred.collect::<Option<_>>().filter(|found: &Vec<_>| found.len() == key.columns.len())?;
            let parent = self.by_name.get(&definition.name).copied();
            let position = |column| parent.and_then(|parent| self.tables[parent].position_of(column));
            let pairs = key.columns.iter().copied().zip(referred).sorted_by_key(|(_, referred)| position(*referred));
            let (columns, parent_columns): (Vec<_>, Vec<_>) = pairs.unzip();
            Some(Link {
                child,
                positions: columns.iter().map(|column| table.position_of(*column)).collect::<Option<_>>()?,
                columns,
                parent_table,
                parent: parent.zip(parent_columns.iter().map(|column| position(*column)).collect()),
                refers_to_key: parent.is_some_and(|parent| self.tables[parent].key == parent_columns),
                parent_columns,
                cascades_updates: key.on_update == Referential::Cascade,
                governs: false,
            })
        });
        links.collect()
    }

    /// The table that another node, or a user, means by `name`.
    pub fn table_named(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).or_else(|| self.by_name.get(&self.catalogue.table(name)?.name)).copied()
    }

    pub fn table_with_id(&self, id: u32) -> Option<usize> {
        self.tables.iter().position(|table| table.id == id)
    }

    pub fn parents_of(&self, table: usize) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(move |link| link.child == table)
    }

    pub fn children_of(&self, table: usize) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(move |link| link.parent.as_ref().is_some_and(|(parent, _)| *parent == table))
    }

    pub fn parent_definition(&self, link: &Link) -> &Table {
        &self.catalogue.tables[link.parent_table]
    }

    /// Whether no foreign key ties `table` to a replicated one.
    pub fn is_isolated(&self, table: usize) -> bool {
        self.children_of(table).next().is_none() && self.parents_of(table).all(|link| link.parent.is_none())
    }
}

/// The cycles and single nodes of a graph. Each comes after all that its edges lead to.
pub fn components(nodes: usize, edges: impl IntoIterator<Item = (usize, usize)>) -> Vec<Vec<usize>> {
    let mut graph = DiGraph::<(), (), usize>::default();
    (0..nodes).for_each(|_| _ = graph.add_node(()));
    graph.extend_with_edges(edges);
    let components = petgraph::algo::kosaraju_scc(&graph);
    components.into_iter().map(|nodes| nodes.into_iter().map(|node| node.index()).sorted().collect()).collect()
}
