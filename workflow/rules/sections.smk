# The audit's sections and the user's own get their rules from their declarations.

for section in study.all_sections.values():

    rule:
        name:
            section.name
        input:
            study.get_section_outputs([section, *map(study.all_sections.get, section.brings)]),
        localrule: True

    jobs.describe_rule(section.name, f'Make the tables and figures of "{section.title}".')


for rule_name, section, analysis in study.list_generated_analysis_rules():

    rule:
        name:
            rule_name
        input:
            unpack(study.make_artifact_inputs(*analysis.needs)),
            **GLYPHS,
        output:
            **get_table_paths(*analysis.tables),
            result=get_result_path(analysis.name),
        log:
            f"logs/{{name}}/{rule_name}.log",
        priority: int(analysis.rates.is_search)
        group:
            jobs.get_group
        conda:
            ENVIRONMENT
        threads: jobs.get_threads
        resources:
            **jobs.resources,
        params:
            **jobs.make_analysis_params(analysis.name, config=analysis.settings),
        shell:
            RUN

    jobs.describe_rule(rule_name, f'"{section.title}": write {", ".join(analysis.tables)}.')


# Starting a job costs more than drawing a figure, so one job draws all of a section's.
for section, suffix in study.list_generated_figure_rules():
    figure_names = [figure.name for figure in section.figures]

    rule:
        name:
            f"{section.name}_{suffix}"
        input:
            **GLYPHS,
            **study.get_figure_inputs(section.name),
        output:
            **study.get_figure_outputs(report, section.name, *figure_names, suffix=suffix),
        log:
            f"logs/{{name}}/{suffix}/{section.name}.log",
        localrule: True
        conda:
            ENVIRONMENT
        threads: jobs.get_threads
        resources:
            **jobs.resources,
        params:
            **jobs.make_figure_params(section.name),
        shell:
            RUN

    jobs.describe_rule(suffix, f'"{section.title}": draw {", ".join(figure_names)}.')


for section in study.compared_sections:

    rule:
        name:
            f"{section.comparison.name}_table"
        input:
            tables=expand(
                get_table_path(section.comparison.table), name=study.get_dataset_names(section)
            ),
        output:
            table=get_table_path(section.comparison.name, COMPARISON_DIRECTORY),
        log:
            f"logs/comparison/{section.comparison.name}.log",
        localrule: True
        conda:
            ENVIRONMENT
        threads: jobs.get_threads
        resources:
            **jobs.resources,
        params:
            **jobs.make_params("compare", settings={"datasets": study.get_dataset_names(section)}),
        shell:
            RUN

    jobs.describe_rule("_table", f"Concatenate each data set's table {section.comparison.table}.")


for section, suffix in product(study.compared_sections, study.figure_formats):

    rule:
        name:
            f"{section.name}_comparison_{suffix}"
        input:
            table=get_table_path(section.comparison.name, COMPARISON_DIRECTORY),
        output:
            **study.get_figure_outputs(report, section.name, section.comparison.name, suffix=suffix),
        log:
            f"logs/comparison/{suffix}/{section.name}.log",
        localrule: True
        conda:
            ENVIRONMENT
        threads: jobs.get_threads
        resources:
            **jobs.resources,
        params:
            **jobs.make_figure_params(section.name, is_comparison=True),
        shell:
            RUN

    jobs.describe_rule(suffix, f"Draw {section.comparison.name}, which compares the data sets.")
