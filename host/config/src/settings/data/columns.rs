//! The key `dataset_columns`, which says which column of a dataset plays which role.

use std::collections::BTreeMap;

use fthost_types::{Error, Reason, Result};
use serde_json::Value;

use super::{RowKind, Stage};
use crate::fields::Fields;
use crate::value::as_text;

const KEY: &str = "dataset_columns";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ColumnRole {
    Prompt,
    /// The query is appended to the prompt, on a new line.
    Query,
    Response,
    History,
    Messages,
    System,
    Tools,
    Chosen,
    Rejected,
    /// The boolean that says whether a reply is desirable.
    Label,
    /// A document.
    Text,
    InputIds,
    Labels,
}

/// The name of the column for each role.
pub type NamedColumns = BTreeMap<ColumnRole, String>;

impl ColumnRole {
    /// Returns the names of the role. The first is fthost's own, and a second is TRL's or LLaMA-Factory's.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Prompt => &["prompt"],
            Self::Query => &["query"],
            Self::Response => &["response", "completion"],
            Self::History => &["history"],
            Self::Messages => &["messages"],
            Self::System => &["system"],
            Self::Tools => &["tools"],
            Self::Chosen => &["chosen"],
            Self::Rejected => &["rejected"],
            Self::Label => &["label", "kto_tag"],
            Self::Text => &["text"],
            Self::InputIds => &["input_ids"],
            Self::Labels => &["labels"],
        }
    }

    /// Whether a row is complete without a column in this role.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::Query | Self::History | Self::System | Self::Tools)
    }

    /// Returns the roles that a kind of row has.
    fn all_of(row_kind: RowKind) -> Vec<Self> {
        let of_prompts = [Self::Query, Self::History, Self::Messages, Self::System, Self::Tools];
        let of_ids = [Self::InputIds, Self::Labels];
        match row_kind {
            RowKind::Chat => [&[Self::Prompt, Self::Response], &of_prompts[..], &of_ids].concat(),
            RowKind::Document => [&[Self::Text, Self::Prompt], &of_ids[..]].concat(),
            RowKind::Pair => [&[Self::Prompt, Self::Chosen, Self::Rejected], &of_prompts[..]].concat(),
            RowKind::Feedback => [&[Self::Prompt, Self::Response, Self::Label], &of_prompts[..]].concat(),
        }
    }

    /// Returns the roles that a plain list of columns may stand for.
    fn lists_of(row_kind: RowKind) -> &'static [&'static [Self]] {
        match row_kind {
            RowKind::Chat => &[&[Self::Prompt, Self::Response], &[Self::Messages]],
            RowKind::Document => &[&[Self::Text]],
            RowKind::Pair => &[&[Self::Prompt, Self::Chosen, Self::Rejected], &[Self::Chosen, Self::Rejected]],
            RowKind::Feedback => &[&[Self::Prompt, Self::Response, Self::Label], &[Self::Messages, Self::Label]],
        }
    }
}

fn refuse<T>(message: String) -> Result<T> {
    Err(Error::invalid(Reason::BadValue, format!("{KEY}: {message}")))
}

fn joined(roles: &[ColumnRole], separator: &str) -> String {
    roles.iter().map(|role| role.names()[0]).collect::<Vec<_>>().join(separator)
}

/// Reads the key, which is a list of columns in the stage's order, or a mapping from roles to columns.
pub(super) fn read(fields: &mut Fields, stage: Stage) -> Result<NamedColumns> {
    let columns = if fields.0.get(KEY).is_some_and(Value::is_object) {
        let members = fields.take(KEY, "a column's name for each role", |value| {
            let members = value.as_object()?.iter().filter(|(_, name)| !name.is_null());
            members.map(|(role, name)| Some((role.clone(), as_text(name)?))).collect()
        })?;
        by_role(members.unwrap_or_default(), stage)?
    } else if let Some(names) = fields.names(KEY)? {
        by_position(names, stage)?
    } else {
        NamedColumns::new()
    };
    check_roles_go_together(&columns)?;
    Ok(columns)
}

fn by_position(names: Vec<String>, stage: Stage) -> Result<NamedColumns> {
    let reads_ids = ColumnRole::all_of(stage.row_kind()).contains(&ColumnRole::InputIds);
    let lists: &[&[ColumnRole]] = if reads_ids && names[0] == "input_ids" {
        &[&[ColumnRole::InputIds], &[ColumnRole::InputIds, ColumnRole::Labels]]
    } else {
        ColumnRole::lists_of(stage.row_kind())
    };
    let Some(roles) = lists.iter().find(|roles| roles.len() == names.len()) else {
        let expected: Vec<_> = lists.iter().map(|roles| joined(roles, ",")).collect();
        return refuse(format!(
            "found {:?}; stage {} expects the columns for {}, or a mapping such as {{prompt: ticket}}",
            names.join(","),
            stage.name(),
            expected.join(" or for "),
        ));
    };
    Ok(roles.iter().copied().zip(names).collect())
}

fn by_role(members: Vec<(String, String)>, stage: Stage) -> Result<NamedColumns> {
    let roles = ColumnRole::all_of(stage.row_kind());
    let mut columns = NamedColumns::new();
    for (role_name, column) in members {
        let Some(role) = roles.iter().find(|role| role.names().contains(&role_name.as_str())) else {
            return refuse(format!(
                "{role_name:?} is not a role in stage {}; write `role: column`, with the roles {}",
                stage.name(),
                joined(&roles, ", "),
            ));
        };
        if columns.insert(*role, column).is_some() {
            return refuse(format!("{} are one role; name it once", role.names().join(" and ")));
        }
    }
    Ok(columns)
}

/// Refuses two roles of which only one would be read.
fn check_roles_go_together(columns: &NamedColumns) -> Result<()> {
    use ColumnRole::{History, InputIds, Labels, Messages, Prompt, Query, Text};
    let excludes = |role, other| match role {
        InputIds | Labels => !matches!(other, InputIds | Labels),
        Messages => matches!(other, Prompt | Query | History),
        Text => other == Prompt,
        _ => false,
    };
    for &role in columns.keys() {
        if let Some(&other) = columns.keys().find(|other| excludes(role, **other)) {
            return refuse(format!("{} cannot both be read; name only one", joined(&[role, other], " and ")));
        }
    }
    Ok(())
}
