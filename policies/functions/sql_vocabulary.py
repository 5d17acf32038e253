"""The lower-case SQL names that `sql.isReadOnly` allows or refuses."""


def _split_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Built-in functions of PostgreSQL, MySQL and SQLite that do not write, lock, sleep, read files or run a query string.
PURE_FUNCTIONS = _split_names("""
    array_agg avg bit_and bit_or bool_and bool_or corr count covar_pop covar_samp every group_concat grouping max min
    mode percentile_cont percentile_disc regr_intercept regr_slope stddev stddev_pop stddev_samp string_agg sum total
    var_pop var_samp variance any_value
    cume_dist dense_rank first_value lag last_value lead nth_value ntile percent_rank rank row_number
    cast coalesce greatest if ifnull iif isnull least nullif
    abs acos asin atan atan2 cbrt ceil ceiling cos degrees div exp floor ln log log10 log2 mod pi pow power radians rand
    random round sign sin sqrt tan trunc truncate width_bucket
    ascii btrim char_length character_length chr concat concat_ws decode encode format hex initcap instr left length
    locate lower lpad ltrim md5 octet_length overlay position printf quote_ident quote_literal regexp_like regexp_match
    regexp_matches regexp_replace regexp_split_to_array regexp_split_to_table regexp_substr replace reverse right rpad
    rtrim sha256 split_part starts_with strpos substr substring substring_index translate trim upper
    age clock_timestamp curdate current_date current_time current_timestamp date date_add date_bin date_format date_part
    date_sub date_trunc datediff datetime day dayofweek extract from_unixtime hour julianday last_day make_date
    make_interval make_timestamp minute month now quarter str_to_date strftime time timestamp timestampdiff timezone
    to_char to_date to_number to_timestamp unix_timestamp unixepoch week weekday year
    array_append array_cat array_length array_position array_remove array_to_json array_to_string cardinality
    daterange generate_series generate_subscripts string_to_array tsrange tstzrange unnest
    json_agg json_array json_array_elements json_array_elements_text json_array_length json_arrayagg json_build_array
    json_build_object json_contains json_each json_each_text json_extract json_extract_path_text json_group_array
    json_length json_object json_object_agg json_object_keys json_type json_typeof json_unquote jsonb_agg
    jsonb_array_elements jsonb_array_elements_text jsonb_array_length jsonb_build_array jsonb_build_object jsonb_each
    jsonb_each_text jsonb_extract_path jsonb_extract_path_text jsonb_object_agg jsonb_object_keys jsonb_path_exists
    jsonb_path_query jsonb_pretty jsonb_typeof row_to_json to_json to_jsonb
    plainto_tsquery to_tsquery to_tsvector ts_rank websearch_to_tsquery
    col_description current_database current_schema database format_type obj_description pg_database_size
    pg_get_constraintdef pg_get_expr pg_get_indexdef pg_get_viewdef pg_indexes_size pg_relation_size pg_size_pretty
    pg_table_size pg_total_relation_size pg_typeof sqlite_version typeof version
""")

# Keywords and type names that an opening parenthesis can follow without being a function call.
PARENTHESIZED_KEYWORDS = _split_names("""
    all and any array as between by case cube distinct else except exists filter from group having ilike in intersect
    join lateral like limit materialized not offset on or over rollup row select sets some then union using values when
    where
    char character decimal numeric timestamptz varchar varying
""")

# Words that never appear unquoted in an accepted statement, whatever the parser makes of them.
FORBIDDEN_WORDS = _split_names("""
    alter create delete drop grant insert into lock merge nextval procedure returning revoke uescape update
""")

# In a FROM clause, PostgreSQL reads these as function calls without parentheses.
VALUE_FUNCTIONS = _split_names("""
    current_catalog current_date current_role current_schema current_time current_timestamp current_user localtime
    localtimestamp session_user system_user user
""")
